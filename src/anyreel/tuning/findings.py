"""All that a tuning found, for the config file, the report and the caller."""

from dataclasses import dataclass
from typing import Any

from anyreel.tuning.cases import Cases
from anyreel.tuning.knobs import STEPS, label
from anyreel.tuning.margin import FUTURE_CLIPS
from anyreel.tuning.search import Search, Trial
from anyreel.tuning.subject import Subject


@dataclass(frozen=True)
class Findings:
    subject: Subject
    bound: float
    cases: Cases  # those in use
    steps: int  # of the exact run
    search: Search
    profile: dict[str, Any] | None  # the probe's
    notes: list[str]  # why options were passed over
    warnings: list[str]
    out_of_time: bool

    def summary(self) -> list[str]:
        """The outcome in a few sentences."""
        if (winner := self.search.winner) is None:
            return [self._why_nothing()]
        return [
            f"With {label(winner.settings)}, denoising does {winner.cost:.0%} of the exact run's work, "
            f"and by the clock it was {winner.speedup:.2f}× as fast.",
            f"On {len(winner.readings)} clips that the search did not use, PSNR averaged {winner.psnr:.1f} dB, and "
            f"the worst was {min(winner.psnrs):.1f} dB. With 95% confidence, {FUTURE_CLIPS} more would average "
            f"{winner.floor:.1f} dB or better; the bound is {self.bound:g} dB.",
            self._against_fewer_steps(),
        ]

    def faster_trials(self) -> list[Trial]:
        return [trial for trial in self.search.trials.values() if trial.cost < 1]

    def _against_fewer_steps(self) -> str:
        winner, fewer = self.search.winner, self.search.fewer_steps
        assert winner is not None
        if set(winner.settings) == {STEPS}:
            return "The winner is fewer steps alone."
        if fewer is None:
            why = "there was no time" if self.out_of_time else "this run cannot take fewer"
            return f"It was not set against fewer steps alone: {why}."
        ours = winner.first(len(fewer.readings))
        return (
            f"Fewer steps alone ({label(fewer.settings)}, {fewer.cost:.0%} of the work) averaged {fewer.psnr:.1f} dB "
            f"on {len(fewer.readings)} of those clips, where the winner has {ours.psnr:.1f} dB for {ours.cost:.0%}."
        )

    def _why_nothing(self) -> str:
        opening = f"Nothing beats the exact settings at {self.bound:g} dB"
        if self.out_of_time:
            return f"{opening} within the time budget, which ended before any setting passed its check."
        if checks := self.search.checks:
            best = max(checks, key=lambda check: check.floor)
            return (
                f"{opening}. The closest, {label(best.settings)}, averaged {best.psnr:.1f} dB on unseen clips, but "
                f"only {best.floor:.1f} dB can be counted on."
            )
        if faster := self.faster_trials():
            best = max(faster, key=lambda trial: trial.psnr)
            return f"{opening}. The closest, {label(best.settings)}, reached {best.psnr:.1f} dB."
        return f"{opening}: no setting that was tried saves time with this model on this hardware."
