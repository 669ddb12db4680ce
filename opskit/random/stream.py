"""A key, and the position of the next call."""

import math
import operator
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from opskit.backends.cuda.arrays import as_operand, has_device_array
from opskit.random.deferred import Draw, deferring
from opskit.random.fill import draw_array, fill
from opskit.random.recipes import Recipe
from opskit.runtime.layouts import Shape, layout_of

FORMAT = 1
POSITIONS, LARGEST_DRAW = 2**64, 2**56  # what their fields of the counter hold

_lock = threading.Lock()  # over every generator's state; held for a few instructions
if os.name == "posix":
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def shape_of(size: Any) -> Shape | None:
    if size is None:
        return None
    shape = tuple(map(operator.index, size)) if np.iterable(size) else (operator.index(size),)
    if min(shape, default=0) < 0:
        raise ValueError(f"negative dimensions are not allowed: size is {size}")
    if math.prod(shape) > LARGEST_DRAW:
        raise ValueError(f"a draw has at most 2**56 elements, but size is {size}")
    return shape


def _result_shape(recipe: Recipe, size: Shape | None, out: np.ndarray | None) -> Shape:
    shapes = [x.shape for x in recipe.parameters if x.ndim]
    shape = size if out is None else out.shape
    if shape is None:
        return np.broadcast_shapes(*shapes) if shapes else ()
    if size not in (None, shape):
        raise ValueError(f"size {size} does not match the shape of out, {shape}")
    if shapes and np.broadcast_shapes(shape, *shapes) != shape:
        given = np.broadcast_shapes(*shapes)
        raise ValueError(f"parameters of shape {given} do not broadcast to the shape {shape}")
    return shape


def destination(out: Any) -> Any:
    if not (isinstance(out, np.ndarray) or has_device_array([out])) or type(out) is tuple:
        raise TypeError(f"only an array can be filled, not {type(out).__name__}")
    target = as_operand(out)
    if not layout_of(target).flags.writeable:
        raise ValueError("output array is read-only")
    return target


def check_out(target: Any, dtype: np.dtype, chunks: Any) -> None:
    if chunks is not None:
        raise TypeError("a draw takes out or chunks, not both")
    if not np.can_cast(dtype, target.dtype, "equiv"):
        raise TypeError(f"out has dtype {target.dtype}, but dtype is {dtype}")


def _word(name: str, value: Any, end: int) -> int:
    if not 0 <= operator.index(value) < end:
        raise ValueError(f"{name} must be from 0 to {end - 1}, not {value}")
    return operator.index(value)


def _plain(value: Any) -> Any:
    """A copy in lists and ints. A seed may be ragged, and may spell a number as a string."""
    if isinstance(value, str):
        return value
    return list(map(_plain, value)) if np.iterable(value) else int(value)


class Stream:
    """The state of a generator, and the one way in which a draw moves it on."""

    def __init__(self, seed: Any = None) -> None:
        is_sequence = isinstance(seed, np.random.SeedSequence)
        self._seeds = seed if is_sequence else np.random.SeedSequence(seed)
        self._key, self._position = int(self._seeds.generate_state(1, np.uint64)[0]), 0

    def spawn(self, n_children: int) -> list[Self]:
        """Independent generators, from the children of this one's SeedSequence."""
        count = _word("n_children", n_children, 2**32)
        with _lock:
            children = self._seeds.spawn(count)
        return [type(self)(child) for child in children]

    def advance(self, delta: int) -> Self:
        """Skip `delta` draws, of any size, and return the generator."""
        self._claim(_word("delta", delta, POSITIONS))
        return self

    @property
    def state(self) -> dict[str, Any]:
        """All that later draws and children depend on, as plain data that JSON can hold."""
        with _lock:
            key, position, seeds = self._key, self._position, self._seeds.state
        return {
            "version": FORMAT,
            "key": [key % 2**32, key >> 32],
            "position": position,
            "seed_sequence": {name: _plain(value) for name, value in seeds.items()},
        }

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        if state.get("version") != FORMAT:
            raise ValueError(f"state must have version {FORMAT}, not {state.get('version')!r}")
        if missing := {"key", "position", "seed_sequence"} - state.keys():
            raise ValueError(f"state lacks {', '.join(sorted(missing))}")
        if np.shape(state["key"]) != (2,):
            raise ValueError(f"the key must be two words, not {state['key']!r}")
        low, high = (_word("a word of the key", word, 2**32) for word in state["key"])
        position = _word("position", state["position"], POSITIONS)
        seeds = np.random.SeedSequence(**state["seed_sequence"])
        if state["seed_sequence"].get("entropy") is None:  # NumPy has made some up
            raise ValueError("state lacks the entropy of its seed_sequence")
        with _lock:
            self._key, self._position, self._seeds = low | high << 32, position, seeds

    def __getstate__(self) -> dict[str, Any]:
        return self.state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.state = state

    def __repr__(self) -> str:
        return f"<opskit.random.Generator key={self._key:#018x} position={self._position}>"

    def _claim(self, count: int) -> tuple[int, int]:
        """The key, and the first of `count` positions that no other call will get."""
        with _lock:
            position = self._position
            if position + count >= POSITIONS:
                raise ValueError(f"position {position} + {count} is past the end of the stream")
            self._position += count
            return self._key, position

    @contextmanager
    def _next_call(self) -> Iterator[tuple[int, int]]:
        """The key and a position. A call that fails gives it back, unless another came since."""
        key, position = self._claim(1)
        try:
            yield key, position
        except Exception:  # such as that there is no GPU, after which the caller may try the CPU
            with _lock:
                if (self._key, self._position) == (key, position + 1):
                    self._position = position
            raise

    def _draw(self, recipe: Recipe, size: Any, out: Any, chunks: Any, unwrap: bool = True) -> Any:
        """Every elementwise draw. A single number is Python's if `unwrap`, and else NumPy's."""
        size, target = shape_of(size), None if out is None else destination(out)
        shape = _result_shape(recipe, size, target)
        if target is not None:
            check_out(target, recipe.dtype, chunks)
        with self._next_call() as stream:
            if chunks is not None:
                from opskit.random.chunked import draw_lazily  # loads Dask

                return draw_lazily(recipe, shape, chunks, stream)
            if target is not None:
                fill(target, recipe, stream)
                return out
            if shape and deferring.get():
                return Draw.of(recipe, shape, stream)
            result = draw_array(recipe, shape, stream)
        if size is None and not shape:
            return result.item() if unwrap else result[()]
        return result
