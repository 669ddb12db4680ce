"""Loop nests, and how they are split. Every target takes its loops from here."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal


def divide_up(whole: int, part: int) -> int:
    return -(-whole // part)


@dataclass(frozen=True)
class Extent:
    """A product of a number and some expressions, kept apart so that divisibility shows."""

    number: int = 1
    terms: tuple[str, ...] = ()

    @staticmethod
    def of(*factors: "int | str | Extent") -> "Extent":
        number, terms = 1, list[str]()
        for factor in factors:
            if isinstance(factor, Extent):
                number *= factor.number
                terms += factor.terms
            elif isinstance(factor, str):
                terms.append(factor)
            else:
                number *= factor
        return Extent(number, tuple(sorted(terms)))

    def __str__(self) -> str:
        number = [] if self.number == 1 and self.terms else [str(self.number)]
        return " * ".join([*number, *self.terms])

    def common(self, other: "Extent") -> "Extent":
        shared = Counter(self.terms) & Counter(other.terms)
        return Extent.of(math.gcd(self.number, other.number), *shared.elements())

    def without(self, divisor: "Extent") -> "Extent":
        rest = Counter(self.terms) - Counter(divisor.terms)
        return Extent.of(self.number // divisor.number, *rest.elements())


@dataclass(frozen=True)
class Loop:
    name: str
    extent: Extent

    def __str__(self) -> str:
        return f"for {self.name} in range({self.extent}):"


@dataclass(frozen=True)
class Claim:
    """A loop whose turns are shared out as it runs. `call` gives the next, or -1."""

    name: str
    call: str

    def __str__(self) -> str:
        # Numba cannot type an assignment expression in the condition.
        return f"while True:\n    {self.name} = {self.call}\n    if {self.name} < 0:\n        break"


@dataclass(frozen=True)
class Let:
    """Rebuilds the index of a loop that was split."""

    name: str
    value: str

    def __str__(self) -> str:
        return f"{self.name} = {self.value}"


@dataclass(frozen=True)
class Mask:
    name: str
    extent: Extent

    def __str__(self) -> str:
        return f"if {self.name} < {self.extent}:"


@dataclass(frozen=True)
class Nest:
    """Statements from the outside in. Each loop and mask encloses all that follow it."""

    statements: tuple[Loop | Claim | Let | Mask, ...]

    @staticmethod
    def over(name: str, *extent: int | str | Extent) -> "Nest":
        return Nest((Loop(name, Extent.of(*extent)),))

    @property
    def masked(self) -> bool:
        return any(isinstance(statement, Mask) for statement in self.statements)

    def loop(self, name: str) -> Loop:
        for statement in self.statements:
            if isinstance(statement, Loop) and statement.name == name:
                return statement
        raise ValueError(f"the nest has no loop named {name!r}")

    def split(
        self,
        name: str,
        factor: int | str | Extent,
        into: tuple[str, str],
        rest: Literal["tail", "mask"],
    ) -> "Nest":
        """Make a loop an outer one around an inner one of `factor` turns.

        If that leaves a rest, the last inner loop is cut short (a tail) or runs its full length
        with the excess masked. An even split needs neither.
        """
        loop, size, (outer, inner) = self.loop(name), Extent.of(factor), into
        if size.number < 1:
            raise ValueError(f"a loop is split by a positive factor, not by {size}")
        common = loop.extent.common(size)
        whole, part = loop.extent.without(common), size.without(common)
        index = Let(name, f"{Extent.of(size, outer)} + {inner}")
        if part == Extent():
            return self._replace(loop, Loop(outer, whole), Loop(inner, size), index)
        turns = Loop(outer, _turns(whole, part))
        if rest == "mask":
            return self._replace(loop, turns, Loop(inner, size), index, Mask(name, loop.extent))
        tail = Extent.of(common, f"min({part}, {whole} - {Extent.of(part, outer)})")
        return self._replace(loop, turns, Loop(inner, tail), index)

    def claimed(self, name: str, by: Loop, call: str) -> "Nest":
        """Have each turn of the loop `by` take turns of loop `name` for as long as any are left."""
        return self._replace(self.loop(name), by, Claim(name, call))

    def without(self, name: str) -> "Nest":
        """The nest less a loop that someone else runs, such as the gufunc over its items."""
        return self._replace(self.loop(name))

    def lines(self) -> tuple[list[str], int]:
        """The source, and the depth at which the body belongs."""
        lines, depth = [], 0
        for statement in self.statements:
            lines += ["    " * depth + line for line in str(statement).splitlines()]
            depth += not isinstance(statement, Let)
        return lines, depth

    def _replace(self, loop: Loop, *by: Loop | Claim | Let | Mask) -> "Nest":
        at = self.statements.index(loop)
        return Nest((*self.statements[:at], *by, *self.statements[at + 1 :]))


def _turns(whole: Extent, part: Extent) -> Extent:
    if part.terms:
        divisor = f"({part})" if " " in str(part) else part
        return Extent.of(f"(({whole} + {part} - 1) // {divisor})")
    if whole.terms:
        return Extent.of(f"(({whole} + {part.number - 1}) // {part})")
    return Extent(divide_up(whole.number, part.number))
