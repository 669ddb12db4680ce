"""Tuples, constant arrays and ranges in a body: their lengths, their items and their iterators."""

import hashlib
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.memory import load_input
from opskit.internals.numba_internals import cgutils, numba, types
from opskit.ir.builder import INT64, loop_of, native
from opskit.jit.arithmetic import Arithmetic
from opskit.jit.codegen import primitive_operator
from opskit.jit.program import Scalar, Unsupported
from opskit.jit.promotion import dtype_of, is_number, scalars_in
from opskit.kernels.primitives import Emitter, Number


class Range(NamedTuple):
    start: Any
    step: Any
    length: Any


class Zip(NamedTuple):
    sequences: tuple[Any, ...]


class Reversed(NamedTuple):
    sequence: Any


class Row(NamedTuple):
    """Part of a constant array, from a flat index that is known only when the kernel runs."""

    array: np.ndarray
    start: Any
    shape: tuple[int, ...]


class Iterator(NamedTuple):
    sequence: Any
    length: Any
    position: Any


def is_tuple(x: object) -> bool:
    """Whether it is one of the user's, and not one of those above."""
    return isinstance(x, tuple) and type(x).__module__ != __name__


def _table(array: np.ndarray) -> str:
    """The name of an operator that reads a copy of `array`, which its machine code holds."""
    dtype = native(array.dtype)
    content = array.astype(dtype).tobytes()
    name = f"table_{hashlib.sha256(dtype.str.encode() + content).hexdigest()[:32]}"
    kind = types.uint16 if dtype.char == "e" else numba.from_dtype(dtype)

    def read(e: Emitter, index: Number) -> Number:
        table = e.builder.module.globals.get(name) or cgutils.global_constant(
            e.builder, name, cgutils.make_bytearray(content)
        )
        table.align = dtype.itemsize
        return load_input(e, e.builder.ptrtoint(table, e.i64), index, None)

    loop = loop_of([INT64], [dtype])
    return primitive_operator(name, loop, read, kind(types.int64), raw_halves=True)


class Sequences(Arithmetic):
    def index(self, x: Any) -> Any:
        """An integer of any dtype as a Python int."""
        if dtype_of(x).kind not in "biu":
            raise Unsupported(f"an integer is needed, not {dtype_of(x)}")
        return self.cast(x, INT64, is_weak=True) if type(x) is Scalar else int(x)

    def length(self, sequence: Any) -> Any:
        match sequence:
            case Range(_, _, length) | Row(_, _, (length, *_)):
                return length
            case Reversed(inner):
                return self.length(inner)
            case Zip(sequences):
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
        if type(length := self.length(sequence)) is Scalar:
            raise Unsupported("the length of a sequence must be a constant here")
        return tuple(self.item(sequence, at) for at in range(length))

    def item(self, sequence: Any, at: Any) -> Any:
        """`at` lies within the sequence."""
        match sequence:
            case Range(start, step, _):
                return self.operate(operator.add, start, self.operate(operator.mul, at, step))
            case Zip(sequences):
                return tuple(self.item(x, at) for x in sequences)
            case Reversed(inner):
                last = self.operate(operator.sub, self.length(inner), 1)
                return self.item(inner, self.operate(operator.sub, last, at))
            case Row(array, start, (_, *shape)):
                start = self.item(Range(start, math.prod(shape), None), at)
                if shape:
                    return Row(array, start, tuple(shape))
                return self.kernel(_table(array), [start], (INT64, native(array.dtype)))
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
        if not scalars_in(items) and len(set(map(type, items))) == 1:
            value = self.item(np.array(items), at)
            return self.cast(value, value.dtype, is_weak=not isinstance(items[0], np.generic))
        chosen = items[0]
        for position, item in enumerate(items[1:], 1):
            chosen = self.select(self.operate(operator.eq, at, position), item, chosen)
        return chosen

    def advance(self, iterator: Iterator) -> tuple[Iterator, Any, Any]:
        """The iterator after one step, the item, and whether there was one."""
        sequence, length, at = iterator
        is_valid = self.operate(operator.lt, at, length)
        after = Iterator(sequence, length, self.operate(operator.add, at, 1))
        if is_valid is False or length == 0:
            return after, None, False
        if type(at) is Scalar and type(sequence) is not Range:  # the item is read even so
            at = self.select(is_valid, at, 0)
        return after, self.item(sequence, at), is_valid
