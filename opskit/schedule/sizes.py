"""Extents, strides and offsets as values, so that one trace and one schedule serve every size.

Code that works out a step or a schedule computes with `Size`s as with ints. It takes the branches
that the present values choose, and each comparison leaves a guard in the active `Script`. What it
has worked out then holds for any values that pass those guards.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields
from fractions import Fraction
from functools import lru_cache
from operator import is_
from types import CodeType, FunctionType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opskit.runtime.error_state import PACKAGE
from opskit.runtime.stages import Stage

T = TypeVar("T")
Monomial = tuple[int, ...]  # the positions of the values that are multiplied
Bounds = tuple[float, float]  # the least and the greatest value, which may be infinite
MISS: Any = object()  # what a script returns when a guard fails
_UNBOUNDED: Bounds = -math.inf, math.inf
_GLOBALS = {"MISS": MISS, "__builtins__": __builtins__}
_FILE = f"{PACKAGE}<script>"  # so that a warning passes over it, to the user's line


class Symbolic:
    """A value that differs from run to run. `source` reads it from the run's values, `v`."""

    __slots__ = ()

    @property
    def source(self) -> str:
        raise NotImplementedError

    @property
    def hint(self) -> Any:
        """Its present value. Only what cannot change an answer may depend on it unguarded."""
        raise NotImplementedError


class Script:
    """Python source that checks guards and computes new values, with their present results.

    Objects enter it by name, so no text of a user's becomes code.
    """

    def __init__(self, values: Sequence[Any] = (), bounds: dict[str, Bounds] | None = None) -> None:
        self.values, self.start = list(values), len(values)
        self.bounds = {} if bounds is None else bounds  # of polynomials, by their sources
        self._earlier, self._bounded_at = dict(self.bounds), dict[str, int]()
        self._lines, self._constants = list[str](), dict[int, tuple[str, object]]()
        self._variables, self._aliases = 0, dict[int, str]()
        self.compared: dict[tuple[str, str, str], bool] = {}  # each has its guard already

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)

    def constant(self, x: object) -> str:
        if x is None or type(x) in (int, bool):
            return repr(x)
        return self._constants.setdefault(id(x), (f"c{len(self._constants)}", x))[0]

    def source(self, x: object) -> str:
        """An expression for `x`, which may be a container of symbolic values."""
        if isinstance(x, Symbolic):
            return x.source
        if not _varies(x):
            return self.constant(x)
        items = "".join(f"{self.source(item)}, " for item in _items(x))
        if type(x) in (tuple, list):
            return f"({items})" if type(x) is tuple else f"[{items}]"
        return f"{self.constant(type(x))}({items})"

    def call(self, function: Callable[..., object], *args: object) -> str:
        return f"{self.constant(function)}({', '.join(map(self.source, args))})"

    def variable_name(self) -> str:
        self._variables += 1
        return f"a{self._variables}"

    def line(self, statement: str) -> None:
        self._lines.append(statement)

    def is_unchanged(self, *args: object) -> str | None:
        """A test that `args` has the present scalars, as a literal does. None if it has arrays."""
        tests = []
        for x in symbols_in(args):
            if not isinstance(value := x.hint, int | float | complex | np.generic):
                return None
            has_one_form = type(value) is int or (type(value) is float and value != 0)
            tests.append(f"{x.source} {'==' if has_one_form else 'is'} {self.constant(value)}")
        return " and ".join(tests)

    def define(self, source: str, value: object) -> int:
        """The position of a new value."""
        if source.isidentifier():  # a constant, or a variable that is not assigned again
            self._aliases[len(self.values)] = source
        else:
            self._lines.append(f"v[{len(self.values)}] = {source}")
        self.values.append(value)
        return len(self.values) - 1

    def guard(self, condition: str, replacing: Sequence[int] = ()) -> int:
        """Its line's number. It takes the place of the guards on these lines, which it implies."""
        line = f"if not ({condition}): return MISS"
        if not replacing and line in self._lines:
            return self._lines.index(line)
        at = replacing[0] if replacing else len(self._lines)
        for number in replacing:
            self._lines[number] = ""
        self._lines[at : at + 1] = [line]
        return at

    def compare(self, x: "Int", relation: str) -> bool:
        """Whether `x == 0` or `x > 0`. A trace's guards on one polynomial narrow one interval."""
        holds = bool(hint(x) == 0 if relation == "==" else hint(x) > 0)
        if not isinstance(x, Size):
            return holds
        terms = {each: factor for each, factor in x.terms.items() if each}
        scale = math.gcd(*terms.values()) * (1 if terms[min(terms)] > 0 else -1)
        source = _source_of(*((each, factor // scale) for each, factor in terms.items()))
        root = Fraction(-x.terms.get((), 0), scale)  # where `x` is 0
        known = low, high = self.bounds.get(source, _UNBOUNDED)
        if relation == "==" and holds:
            low = high = int(root)
        elif relation == "==":
            if low <= root <= high:
                self.guard(f"{x.source} != 0")
        elif holds == (scale > 0):
            low = max(low, math.floor(root) + 1 if holds else math.ceil(root))
        else:
            high = min(high, math.ceil(root) - 1 if holds else math.floor(root))
        if (low, high) != known:
            self._narrow(source, low, high)
        return holds

    def _narrow(self, source: str, low: float, high: float) -> None:
        self.bounds[source], (least, most) = (low, high), self._earlier.get(source, _UNBOUNDED)
        sides = f"{low} <= " if low > least else "", f" <= {high}" if high < most else ""
        own = [self._bounded_at[source]] if source in self._bounded_at else []
        self._bounded_at[source] = self.guard(source.join(sides), own)

    def evaluate(self, function: Callable[..., T], *args: object) -> T:
        """For the present values. If that raises, the script holds only for values that do too."""
        values = hint(args)
        try:
            return function(*values)
        except Exception:
            self.guard(self.call(_raises, function, *args))
            raise

    def fact(self, function: Callable[..., T], *args: object) -> T:
        """What `function` says of the present values, under a guard that it says so again."""
        found = self.evaluate(function, *args)
        if _varies(args):
            again = f"{self.call(function, *args)} == {self.constant(found)}"
            self.guard(f"{test} or {again}" if (test := self.is_unchanged(*args)) else again)
        return found

    def compile(self, parameters: str, *ending: str) -> Callable[..., Any]:
        """New values are local variables, until `ending` stores them. `@7` is the position 7.

        Constants and positions are default arguments, so the rounds of a loop share their code.
        """
        defaults, positions = dict(self._constants.values()), dict[int, str]()

        def named(match: re.Match[str]) -> str:
            at = int(match[1] or match[2])
            if match[1] and self.start <= at < len(self.values):
                return self._aliases.get(at) or f"v{at - self.start}"
            defaults[name := positions.setdefault(at, f"p{len(positions)}")] = at
            return f"v[{name}]" if match[1] else name

        # A value on which the script fails is one that it was not made for.
        checks = ["try:", *(f"    {x}" for x in self._lines if x), "except Exception: return MISS"]
        body = "\n    ".join([*(checks if self._lines else []), *ending])
        body = re.sub(r"\bv\[(\d+)\]|@(\d+)", named, body)
        code = _compiled(f"def script({', '.join([parameters, *defaults])}):\n    {body}")
        return FunctionType(code, _GLOBALS, None, (*defaults.values(),))


@lru_cache(4096)
def _compiled(source: str) -> CodeType:
    return next(x for x in compile(source, _FILE, "exec").co_consts if type(x) is CodeType)


active: ContextVar[Script] = ContextVar("opskit.script")


def _raises(function: Callable[..., object], *args: object) -> bool:
    try:
        function(*args)
    except Exception:
        return True
    return False


def _items(x: Any) -> Sequence[object]:
    if isinstance(x, tuple | list):
        return x
    if type(x) is slice:
        return x.start, x.stop, x.step
    return [getattr(x, field.name) for field in fields(x) if field.init] if type(x) is Stage else ()


def _varies(x: object) -> bool:
    return type(x) is not int and (isinstance(x, Symbolic) or any(map(_varies, _items(x))))


def symbols_in(x: object) -> Iterator[Symbolic]:
    if isinstance(x, Symbolic):
        yield x
    else:
        for item in _items(x):
            yield from symbols_in(item)


def positions_in(x: object) -> list[int]:
    """Of the values that the `Size`s in `x` are made of."""
    sizes: Iterable[Any] = symbols_in(x)
    return sorted({at for size in sizes for monomial in size.terms for at in monomial})


def hint(x: Any) -> Any:
    """`x` with the present value in place of each symbolic one."""
    if isinstance(x, Symbolic):
        return x.hint
    if type(x) is int or not (own := _items(x)):
        return x
    items = [item if type(item) is int else hint(item) for item in own]
    if all(map(is_, items, own)):
        return x
    return type(x)(items) if type(x) in (tuple, list) else type(x)(*items)


def evaluator(x: object) -> Callable[[list[Any]], Any]:
    """A function that gives `x` for any run's values."""
    script = Script()
    return script.compile("v", f"return {script.source(x)}")


class Slot(Symbolic):
    """Whatever lies at a position."""

    __slots__ = ("position",)

    def __init__(self, position: int) -> None:
        self.position = position

    @property
    def source(self) -> str:
        return f"v[{self.position}]"

    @property
    def hint(self) -> Any:
        return active.get().values[self.position]


class Size(Symbolic):
    """A polynomial in a run's integers. Arithmetic gives a plain int where they cancel."""

    __slots__ = ("_source", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms, self._source = terms, _source_of(*terms.items())

    @staticmethod
    def at(position: int) -> "Size":
        return Size({(position,): 1})

    @property
    def source(self) -> str:
        return self._source

    @property
    def hint(self) -> int:
        values, total = active.get().values, 0
        for x, factor in self.terms.items():
            for at in x:
                factor *= values[at]
            total += factor
        return total

    def __repr__(self) -> str:
        return self.source

    def __hash__(self) -> int:
        """A dict finds only the same polynomial, and so leaves no guard."""
        return hash(self._source)

    def __index__(self) -> int:
        """Whatever needs a real int gets one, for this value alone."""
        active.get().compare(self - self.hint, "==")
        return self.hint

    def __add__(self, other: "Int") -> "Int":
        if not isinstance(other, int | Size):
            return NotImplemented
        if type(other) is int and not other:
            return self
        terms = dict(self.terms)
        for x, factor in _terms(other).items():
            terms[x] = terms.get(x, 0) + factor
        return _simplified(terms)

    def __mul__(self, other: "Int") -> "Int":
        if not isinstance(other, int | Size):
            return NotImplemented
        if isinstance(other, int) and other in (0, 1):
            return self if other else 0
        if isinstance(other, int):
            return Size({x: factor * other for x, factor in self.terms.items()})
        terms: dict[Monomial, int] = defaultdict(int)
        for x, one in self.terms.items():
            for y, another in _terms(other).items():
                terms[tuple(sorted(x + y))] += one * another
        return _simplified(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Int":
        return self * -1

    def __sub__(self, other: "Int") -> "Int":
        return self + -other if isinstance(other, int | Size) else NotImplemented

    def __rsub__(self, other: int) -> "Int":
        return -self + other

    def bit_length(self) -> "Size":
        source, value = f"{self.source}.bit_length()", self.hint.bit_length()
        return Size.at(active.get().define(source, value))

    def __abs__(self) -> "Int":
        return -self if self < 0 else self

    def __floordiv__(self, other: "Int") -> "Int":
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> "Int":
        return _quotient(other, self)

    def __mod__(self, other: "Int") -> "Int":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Int":
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size) and other._source == self._source:
            return True
        return _holds(self, "==", other) if isinstance(other, int | Size) else NotImplemented

    def __gt__(self, other: "Int") -> bool:
        return _holds(self, ">", other)

    def __lt__(self, other: "Int") -> bool:
        return _holds(other, ">", self)

    def __ge__(self, other: "Int") -> bool:
        return not self < other

    def __le__(self, other: "Int") -> bool:
        return not self > other

    def __bool__(self) -> bool:
        return self != 0


Int: TypeAlias = int | Size
Shape: TypeAlias = tuple[Int, ...]


def product(factors: Iterable[Int]) -> Int:
    total: Int = 1
    for factor in factors:
        total = total * factor
    return total


@lru_cache(4096)
def _source_of(*terms: tuple[Monomial, int]) -> str:
    products = (
        "*".join([*([] if factor == 1 and x else [str(factor)]), *(f"v[{at}]" for at in x)])
        for x, factor in sorted(terms)
    )
    return f"({' + '.join(products)})"


def _terms(x: Int) -> dict[Monomial, int]:
    return x.terms if isinstance(x, Size) else {(): x}


def _simplified(terms: dict[Monomial, int]) -> Int:
    terms = {x: factor for x, factor in terms.items() if factor}
    return Size(terms) if any(terms) else terms.get((), 0)


def _holds(left: Int, relation: str, right: Int) -> bool:
    """The relation is `==` or `>`."""
    script, key = active.get(), (repr(left), relation, repr(right))
    if key not in script.compared:
        script.compared[key] = script.compare(left - right, relation)
    return script.compared[key]


def _quotient(dividend: Int, divisor: Int) -> Int:
    if divisor == 0:
        raise ZeroDivisionError("a size is divided by zero")
    if len(_terms(divisor)) == 1:
        ((common, scale),) = _terms(divisor).items()
        terms = _terms(dividend).items()
        if all(Counter(common) <= Counter(x) and not factor % scale for x, factor in terms):
            rests = ((Counter(x) - Counter(common), factor // scale) for x, factor in terms)
            return _simplified({tuple(sorted(x.elements())): factor for x, factor in rests})
    script = active.get()
    source = f"{script.source(dividend)} // {script.source(divisor)}"
    return Size.at(script.define(source, hint(dividend) // hint(divisor)))
