"""Which sizes and frame counts a model can make, and the nearest ones when it cannot."""

from dataclasses import dataclass

from anyreel.errors import SettingsError


@dataclass(frozen=True)
class SizeRule:
    """The values `first`, `first + step`, ... up to `largest`."""

    step: int
    first: int
    largest: int | None = None

    def allows(self, value: int) -> bool:
        return self.first <= value <= (self.largest or value) and (value - self.first) % self.step == 0

    def check(self, name: str, value: int | None) -> None:
        if value is None or self.allows(value):
            return
        if self.largest == self.first:
            raise SettingsError(f"This model makes only {name} {self.first}, not {value}. Leave {name} out.")
        if self.largest is not None and value > self.largest:
            raise SettingsError(f"This model cannot make {name} {value}: its limit is {self.largest}. Ask for less.")
        below = value - (value - self.first) % self.step
        nearest = " or ".join(str(size) for size in (below, below + self.step) if self.allows(size))
        rule = f"a multiple of {self.step}" + (f", plus {self.first % self.step}" if self.first % self.step else "")
        raise SettingsError(f"This model cannot make {name} {value}: it must be {rule}. Use {nearest}.")
