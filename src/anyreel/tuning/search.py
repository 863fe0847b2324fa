"""The search: a ladder of ever bolder settings, and a check of the highest rung that holds the bound.

Each rung turns one knob further than the rung below and turns none back. Which knob is decided by measurements
alone, and the bound only says where to stop. A stricter bound therefore ends on the same ladder, no higher up.

No clock takes part in those decisions. A candidate's cost is the number of steps that it computes, times the
`step_cost` of its levels.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple, Protocol

from anyreel.tuning import margin
from anyreel.tuning.cases import Case, Cases
from anyreel.tuning.knobs import CACHE, STEPS, Knob, Settings, label

logger = logging.getLogger(__name__)

_LEAST_GAIN = 0.97  # A rung costs at most this much of the one below.
# The step cache meets fewer steps where it first halves the work or falls to this PSNR.
_DUEL_COST, _DUEL_PSNR = 0.5, 30.0
_TRIALS_AFTER_DUEL = 3  # that it must leave time for
_USUAL_SPREAD = 3.0  # dB, from clip to clip
_SPARE = 1.15  # on estimates of time

Position = Mapping[Knob, int]  # the level of each knob in use


class OutOfTimeError(Exception):
    """The budget does not cover a run. What has been measured can still be read."""


class FailedError(Exception):
    """These settings are refused here, or their run broke down."""


class Reading(NamedTuple):
    """One clip, against the exact one of the same case."""

    psnr: float
    steps: int  # computed, so without those that the cache skipped
    exact_steps: int
    seconds: float  # of denoising
    exact_seconds: float


class Bench(Protocol):
    def read(self, settings: Settings, case: Case) -> Reading:
        """Measure a clip, or remember it. Raises OutOfTimeError or FailedError."""

    def estimate(self, settings: Settings, cases: Sequence[Case], cost: float) -> float:
        """The seconds that reading these would take, references included. Zero if all are remembered."""

    def seconds_left(self) -> float: ...


@dataclass(frozen=True)
class Trial:
    settings: Settings
    step_cost: float
    readings: tuple[Reading, ...]

    @property
    def psnrs(self) -> list[float]:
        return [reading.psnr for reading in self.readings]

    @property
    def psnr(self) -> float:
        return fmean(self.psnrs)

    @property
    def floor(self) -> float:
        return margin.floor(self.psnrs)

    @property
    def cost(self) -> float:
        """The work of denoising, as a share of the exact run's."""
        return self.step_cost * fmean(reading.steps / reading.exact_steps for reading in self.readings)

    @property
    def speedup(self) -> float:
        """Of denoising, by the clock. The medians leave out a first run's warm-up."""
        return median(each.exact_seconds for each in self.readings) / median(each.seconds for each in self.readings)

    def first(self, count: int) -> "Trial":
        return Trial(self.settings, self.step_cost, self.readings[:count])


class _Rung(NamedTuple):
    position: Position
    trial: Trial | None  # None for the exact settings

    @property
    def cost(self) -> float:
        return self.trial.cost if self.trial else 1.0

    @property
    def error(self) -> float:
        return 10 ** (-self.trial.psnr / 10) if self.trial else 0.0


class Search:
    """`run` fills in the public attributes."""

    def __init__(self, bench: Bench, cases: Cases, knobs: Sequence[Knob], bound: float, steps: int) -> None:
        """`steps` is the exact run's `num_inference_steps`."""
        self._bench, self._cases, self._knobs, self._bound, self._steps = bench, cases, list(knobs), bound, steps
        self._top = _Rung({}, None)
        self._idle: dict[Knob, int] = {}  # the highest level that is known to change nothing
        self.trials: dict[str, Trial] = {}  # everything measured on all the search's cases, by label
        self.notes: dict[str, str] = {}  # why a setting dropped out
        self.ladder: list[Trial] = []  # the rungs that hold the bound on the search's cases
        self.checks: list[Trial] = []  # on the check's cases, from the highest rung down
        self.winner: Trial | None = None  # the last of `checks`, if it passed
        self.fewer_steps: Trial | None = None  # as much work as the winner, on the first of the check's cases
        self.out_of_time = False

    def run(self) -> None:
        steps = self._knob(STEPS)
        self._duel()
        self._climb()
        if self.out_of_time:
            self._add_stray_trials()
        self._check()
        if self.winner and steps and set(self.winner.settings) != {STEPS}:
            self._set_against_fewer_steps(self.winner)

    def _knob(self, setting: str) -> Knob | None:
        return next((knob for knob in self._knobs if knob.setting == setting), None)

    def _duel(self) -> None:
        """Keep the step cache or fewer steps, whichever errs less for the same work.

        Both save passes of the denoiser, so either takes away what the other would save. The ladder cannot undo a
        choice, and their first levels say little about the later ones.
        """
        cache, steps = self._knob(CACHE), self._knob(STEPS)
        if cache is None or steps is None:
            return
        try:
            self._knobs.remove(self._loser(cache, steps))
        except FailedError:
            pass  # The climb drops it.
        except OutOfTimeError:
            self.out_of_time = True

    def _loser(self, cache: Knob, steps: Knob) -> Knob:
        cases = self._cases.search
        # The mildest levels are too mild, and every other one of the rest is enough to find the place.
        for index in reversed(range(len(cache.levels) - 1, len(cache.levels) // 3 - 1, -2)):
            glance = self._trial(cache.levels[index].settings, 1.0, cases[:1], _TRIALS_AFTER_DUEL)
            if glance.cost == 1:
                self._idle[cache] = index
            if glance.cost <= _DUEL_COST or glance.psnr < _DUEL_PSNR:
                break
        if glance.cost > _LEAST_GAIN:
            self.notes[CACHE] = "It skips no steps."
            return cache
        cached = self._trial(glance.settings, 1.0, cases, _TRIALS_AFTER_DUEL)
        fewer = self._trial(self._steps_like(cached), 1.0, cases, _TRIALS_AFTER_DUEL)
        loser, worse, better = (cache, cached, fewer) if fewer.psnr >= cached.psnr else (steps, fewer, cached)
        self.notes[loser.setting] = (
            f"For about the same work, {label(worse.settings)} gave {worse.psnr:.1f} dB, "
            f"and {label(better.settings)} gave {better.psnr:.1f} dB."
        )
        return loser

    def _climb(self) -> None:
        """Take the move that saves the most for the error it adds. Only the most promising is measured anew."""
        promise = dict.fromkeys(self._knobs, math.inf)
        moves: dict[Knob, _Rung] = {}  # those measured from the present rung
        while promise:
            knob = max(promise, key=promise.__getitem__)
            if knob not in moves:
                if move := self._move(knob):
                    moves[knob], promise[knob] = move, _efficiency(self._top, move)
                else:
                    del promise[knob]
                continue
            if not self.ladder:  # The mildest move comes first, so that a strict bound finds it.
                knob = min(moves, key=lambda each: moves[each].error)
            move, moves = moves[knob], {}
            assert move.trial is not None
            if move.trial.psnr < self._bound:
                return
            self._top = move
            self.ladder.append(move.trial)
            for rival in [other for other in promise if other is not knob and other.setting == knob.setting]:
                del promise[rival]

    def _add_stray_trials(self) -> None:
        """With no time to climb on, any faster trial that holds the bound is worth a check."""
        for trial in sorted(self.trials.values(), key=lambda trial: -trial.cost):
            if trial.psnr >= self._bound and trial.cost <= _LEAST_GAIN * (self.ladder[-1].cost if self.ladder else 1):
                self.ladder.append(trial)

    def _move(self, knob: Knob) -> _Rung | None:
        """The knob's next level that saves work."""
        below = self._top.trial
        for index in range(self._top.position.get(knob, self._idle.get(knob, -1)) + 1, len(knob.levels)):
            position = {**self._top.position, knob: index}
            levels = [each.levels[position[each]] for each in self._knobs if each in position]
            settings = {name: value for level in levels for name, value in level.settings.items()}
            step_cost = math.prod(level.step_cost for level in levels)
            try:
                # One clip is enough to show that a threshold skips no more than the last.
                for cases in (self._cases.search[:1], self._cases.search):
                    trial = self._trial(settings, step_cost, cases)
                    if trial.cost > _LEAST_GAIN * (below.first(len(cases)).cost if below else 1.0):
                        break
                else:
                    return _Rung(position, trial)
            except FailedError:
                return None
            except OutOfTimeError:
                self.out_of_time = True
                return None
        return None

    def _trial(self, settings: Settings, step_cost: float, cases: Sequence[Case], more: int = 0) -> Trial:
        """Measure on the search's cases, unless that would leave no time for `more` trials and a check."""
        bench, safe = self._bench, self._safe_rung(self.ladder)
        cost = safe.cost if safe else 1.0
        if needed := bench.estimate(settings, cases, self._top.cost):
            # The extra case stands for the comparison with fewer steps.
            reserve = bench.estimate(settings, [*self._cases.check, self._cases.check[0]], cost)
            reserve += more * bench.estimate(settings, self._cases.search, 1.0)
            if _SPARE * (needed + reserve) > bench.seconds_left():
                raise OutOfTimeError
        trial = self._measure(settings, step_cost, cases)
        if len(cases) == len(self._cases.search) and label(settings) not in self.trials:
            self.trials[label(settings)] = trial
            logger.info("Tried %s: %.1f dB for %.0f%% of the work.", label(settings), trial.psnr, 100 * trial.cost)
        return trial

    def _safe_rung(self, rungs: Sequence[Trial]) -> Trial | None:
        """The highest that is likely to pass its check, or else the lowest. Time is kept for checking it."""
        search, check = len(self._cases.search), len(self._cases.check)
        # The check's margin, and twice the usual difference between the two means.
        shortfall = _USUAL_SPREAD * (margin.width(check) + 2 * math.sqrt(1 / search + 1 / check))
        likely = [rung for rung in rungs if rung.psnr - shortfall >= self._bound]
        return likely[-1] if likely else rungs[0] if rungs else None

    def _measure(self, settings: Settings, step_cost: float, cases: Sequence[Case]) -> Trial:
        try:
            return Trial(settings, step_cost, tuple(self._bench.read(settings, case) for case in cases))
        except FailedError as error:
            self.notes[label(settings)] = str(error)
            raise

    def _check(self) -> None:
        """Step down the ladder until a rung holds the bound, with a margin, on cases that the search did not use."""
        for height, rung in reversed(list(enumerate(self.ladder, 1))):
            safe = self._safe_rung(self.ladder[:height])
            assert safe is not None
            needed, again = (self._bench.estimate(each.settings, self._cases.check, each.cost) for each in (rung, safe))
            if needed and rung is not safe and _SPARE * (needed + again) > self._bench.seconds_left():
                self.out_of_time = True
                continue
            logger.info("Checking %s on %d unseen clips.", label(rung.settings), len(self._cases.check))
            try:
                check = self._measure(rung.settings, rung.step_cost, self._cases.check)
            except OutOfTimeError:
                self.out_of_time = True
                continue
            except FailedError:
                continue
            self.checks.append(check)
            logger.info("Mean %.1f dB, of which %.1f dB can be counted on.", check.psnr, check.floor)
            if check.floor >= self._bound:
                self.winner = check
                return

    def _set_against_fewer_steps(self, winner: Trial) -> None:
        for count in range(1, len(self._cases.check) + 1):
            try:
                self.fewer_steps = self._measure(self._steps_like(winner), 1.0, self._cases.check[:count])
            except (OutOfTimeError, FailedError):
                return

    def _steps_like(self, trial: Trial) -> Settings:
        """Fewer steps alone, for about the trial's work."""
        return {STEPS: max(1, min(self._steps - 1, round(trial.cost * self._steps)))}


def _efficiency(rung: _Rung, move: _Rung) -> float:
    # A move can seem to add no error by chance.
    return math.log(rung.cost / move.cost) / max(move.error - rung.error, 0.05 * move.error)
