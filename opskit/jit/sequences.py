"""Tuples, constant arrays and ranges in a body: their lengths, their items and their iterators."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from opskit.backends import tables
from opskit.internals.numba_internals import numba, types
from opskit.ir.builder import INT64, loop_of
from opskit.jit.arithmetic import Arithmetic
from opskit.jit.codegen import primitive_operator
from opskit.jit.program import WEAK, List, Scalar, Unsupported
from opskit.jit.promotion import dtype_of, either, fits, is_number, scalars_in


class Range(NamedTuple):
    start: Any
    step: Any
    length: Any


class Zip(NamedTuple):
    sequences: tuple[Any, ...]
    token: object  # by which `Sequences.consume` knows it


class Reversed(NamedTuple):
    sequences: tuple[Any]
    token: object


class Row(NamedTuple):
    """Part of a constant array, from a flat index that is known only when the kernel runs."""

    array: np.ndarray
    start: Any
    shape: tuple[int, ...]


class Iterator(NamedTuple):
    sequence: Any
    length: Any
    position: Any
    is_literal: bool = True  # a constant position gives a constant item


def is_tuple(x: object) -> bool:
    """Whether it is one of the user's, and not one of those above."""
    return isinstance(x, tuple) and type(x).__module__ != __name__


def refuse_stand_ins(*values: Any) -> None:
    """Other code would take a `Range` for a tuple of its fields."""
    for x in values:
        if is_tuple(x):
            refuse_stand_ins(*x)
        elif isinstance(x, tuple):
            raise Unsupported(
                f"a {type(x).__name__.lower()} is passed to code that is not translated"
            )


def holds_tuple(sequence: Any) -> bool:
    if isinstance(sequence, Zip | Reversed):
        return any(map(holds_tuple, sequence.sequences))
    return is_tuple(sequence)


def as_value(constant: Any) -> Any:
    """What stands in a body for a global, or for an attribute of one."""
    if type(constant) is range:
        return Range(constant.start, constant.step, len(constant))
    if type(constant) in (list, set, frozenset):
        return List(map(as_value, constant))
    return tuple(map(as_value, constant)) if type(constant) is tuple else constant


class Sequences(Arithmetic):
    def __init__(self) -> None:
        super().__init__()
        self.kept: list[object] = []  # what the code knows by address
        self.unread: set[object] = set()  # the tokens of iterators made in this turn of a loop
        self._readers: dict[int, tuple[np.ndarray, str]] = {}

    def _reader(self, array: np.ndarray) -> str:
        """The name of an operator that reads an element of the array as it is now."""
        if id(array) not in self._readers:
            symbol, values = tables.snapshot(array)
            kind = types.uint16 if values.dtype.char == "e" else numba.from_dtype(values.dtype)
            loop, emit = loop_of([INT64], [values.dtype]), lambda e, at: tables.read(symbol, e, at)
            primitive_operator(symbol, loop, emit, kind(types.int64), raw_halves=True)
            self.kept.append(values)
            self._readers[id(array)] = array, symbol
        return self._readers[id(array)][1]

    def iterator(self, kind: type[Zip | Reversed], *sequences: Any) -> Zip | Reversed:
        self.unread.add(token := object())
        return kind(sequences, token)

    def consume(self, sequence: Any) -> Any:
        """A `zip` goes on where it stopped. Here it would start again, so it is read only once."""
        if isinstance(sequence, Zip | Reversed):
            if sequence.token not in self.unread:
                raise Unsupported("an iterator is read more than once")
            self.unread.remove(sequence.token)
            for inner in sequence.sequences:
                self.consume(inner)
        return sequence

    def index(self, x: Any) -> Any:
        """An integer of any dtype as a Python int."""
        if dtype_of(x).kind not in "biu":
            raise Unsupported(f"an integer is needed, not {dtype_of(x)}")
        return self.cast(self.checked(x, INT64), INT64, WEAK) if type(x) is Scalar else int(x)

    def length(self, sequence: Any) -> Any:
        match sequence:
            case Range(_, _, length) | Row(_, _, (length, *_)):
                return length
            case Zip(sequences) | Reversed(sequences):
                shortest, *others = map(self.length, sequences)
                for other in others:
                    shortest = self.extreme(operator.lt, shortest, other)
                return shortest
        if is_tuple(sequence) or (isinstance(sequence, np.ndarray) and sequence.ndim):
            return len(sequence)
        raise Unsupported(f"{type(sequence).__name__} is not a tuple, an array or a range")

    def extreme(self, is_beyond: Any, x: Any, y: Any) -> Any:
        """As Python's `min` and `max` choose."""
        test = self.operate(is_beyond, y, x)
        return self.select(test, y, x) if type(test) is Scalar else y if test else x

    def items(self, sequence: Any) -> tuple[Any, ...]:
        if type(length := self.length(self.consume(sequence))) is Scalar:
            raise Unsupported("the length of a sequence must be a constant here")
        return tuple(self.item(sequence, at) for at in range(length))

    def item(self, sequence: Any, at: Any) -> Any:
        """`at` lies within the sequence."""
        match sequence:
            case Range(start, step, _):
                return self.operate(operator.add, start, self.operate(operator.mul, at, step))
            case Zip(sequences):
                return tuple(self.item(x, at) for x in sequences)
            case Reversed((inner,)):
                last = self.operate(operator.sub, self.length(inner), 1)
                return self.item(inner, self.operate(operator.sub, last, at))
            case Row(array, start, (_, *shape)):
                start = self.item(Range(start, math.prod(shape), None), at)
                if shape:
                    return Row(array, start, tuple(shape))
                return self.kernel(
                    self._reader(array), [start], (INT64, array.dtype.newbyteorder("="))
                )
        if type(at) is not Scalar:
            return sequence[at]
        if isinstance(sequence, np.ndarray):
            return self.item(Row(sequence, 0, sequence.shape), at)
        return self._choice(sequence, at)

    def _choice(self, items: tuple[Any, ...], at: Scalar) -> Any:
        if all(is_tuple(x) and len(x) == len(items[0]) for x in items):
            columns = zip(*items, strict=True)
            return tuple.__new__(type(items[0]), [self._choice(x, at) for x in columns])
        if not all(map(is_number, items)):
            raise Unsupported("the index of this tuple must be a constant")
        dtype, meets_as = either(items, self.as_numba)
        if not scalars_in(items) and (dtype.kind not in "iu" or all(fits(x, dtype) for x in items)):
            return self.cast(self.item(np.array(items, dtype), at), dtype, meets_as)
        chosen = items[0]
        for position, item in enumerate(items[1:], 1):
            chosen = self.select(self.operate(operator.eq, at, position), item, chosen)
        return chosen

    def advance(self, iterator: Iterator) -> tuple[Iterator, Any, Any]:
        """The iterator after one step, the item, and whether there was one."""
        sequence, length, at, is_literal = iterator
        is_valid = self.operate(operator.lt, at, length)
        after = iterator._replace(position=self.operate(operator.add, at, 1))
        if is_valid is False or length == 0:
            return after, None, False
        if type(at) is Scalar and type(sequence) is not Range:  # the item is read even so
            at = self.select(is_valid, at, 0)
        return (
            after,
            self.item(sequence, at if is_literal else self.cast(at, INT64, WEAK)),
            is_valid,
        )
