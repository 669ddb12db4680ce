"""The generator: a key, and the position of its next call."""

import math
import operator
import os
import threading
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from opskit.backends.cuda.arrays import as_operand, has_device_array
from opskit.random import recipes
from opskit.random.deferred import Draw, deferring, elementwise
from opskit.random.fill import fill
from opskit.random.recipes import Recipe
from opskit.runtime.layouts import Shape, layout_of

FORMAT = 1
POSITIONS, LARGEST_DRAW = 2**64, 2**56  # what their fields of the counter hold

_lock = threading.Lock()  # over every generator's state; held for a few instructions
if os.name == "posix":
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _shape(size: Any) -> Shape | None:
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
        bounds = np.broadcast_shapes(*shapes)
        raise ValueError(f"bounds of shape {bounds} do not broadcast to the shape {shape}")
    return shape


def _destination(out: Any) -> Any:
    if not (isinstance(out, np.ndarray) or has_device_array([out])) or type(out) is tuple:
        raise TypeError(f"only an array can be filled, not {type(out).__name__}")
    target = as_operand(out)
    if not layout_of(target).flags.writeable:
        raise ValueError("output array is read-only")
    return target


def _word(name: str, value: Any, end: int) -> int:
    if not 0 <= operator.index(value) < end:
        raise ValueError(f"{name} must be from 0 to {end - 1}, not {value}")
    return operator.index(value)


def _plain(value: Any) -> Any:
    """A copy in lists and ints. A seed may be ragged, and may spell a number as a string."""
    if isinstance(value, str):
        return value
    return list(map(_plain, value)) if np.iterable(value) else int(value)


class Generator:
    """Random numbers that depend only on the seed, the call's position and the element's index.

    `seed` is what `numpy.random.SeedSequence` takes, or one of those. Every draw takes one
    position, whatever its size. Threads may share a generator.

    With `chunks`, a draw is a lazy Dask array of the numbers that it would have had in memory.
    """

    def __init__(self, seed: Any = None) -> None:
        is_sequence = isinstance(seed, np.random.SeedSequence)
        self._seeds = seed if is_sequence else np.random.SeedSequence(seed)
        self._key, self._position = int(self._seeds.generate_state(1, np.uint64)[0]), 0

    @elementwise
    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
        *,
        out: Any = None,
        chunks: Any = None,
    ) -> Any:
        """Integers from `low` up to `high`, or from 0 up to `low`, each equally likely.

        `high` itself is drawn only with `endpoint`. The bounds may be arrays.
        """
        kind = np.dtype(dtype)
        if kind.kind not in "biu":
            raise TypeError(f"dtype must be bool or an integer type, not {kind}")
        if (size := _shape(size)) and 0 in size:
            low, high = 0, 1  # NumPy draws nothing from any range
        result = self._draw(recipes.integers(low, high, kind, bool(endpoint)), size, out, chunks)
        is_python = isinstance(result, np.generic) and (dtype is int or dtype is bool)
        return result.item() if is_python else result

    def random_(self, a: Any, low: Any = None, high: Any = None) -> Any:
        """Fill `a` with integers from `low` up to `high`, or from 0 up to `low`, and return it.

        With no bounds they go from 0 to the last consecutive integer that the dtype holds,
        inclusive: its maximum, or 2**p for a float with p significand bits.
        """
        dtype = _destination(a).dtype
        if low is None:
            low, high = 0, recipes.whole_range(dtype)[1] + 1 if high is None else high
        return self._draw(recipes.integers(low, high, dtype, False), None, a, None)

    @elementwise
    def random(
        self, size: Any = None, dtype: Any = np.float64, out: Any = None, *, chunks: Any = None
    ) -> Any:
        """Floats in [0, 1): multiples of 2**-53, or of 2**-24 in float32."""
        result = self._draw(recipes.fractions(np.dtype(dtype)), _shape(size), out, chunks)
        return result.item() if isinstance(result, np.generic) else result

    @elementwise
    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Any = None,
        dtype: Any = np.float64,
        *,
        out: Any = None,
        chunks: Any = None,
    ) -> Any:
        """Floats in [low, high). The bounds may be arrays, and are first rounded to `dtype`."""
        result = self._draw(recipes.uniform(low, high, np.dtype(dtype)), _shape(size), out, chunks)
        return result.item() if isinstance(result, np.generic) else result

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

    def _give_back(self, key: int, position: int) -> None:
        """Undo the claim of a call that failed, unless another has come since."""
        with _lock:
            if (self._key, self._position) == (key, position + 1):
                self._position = position

    def _draw(self, recipe: Recipe, size: Shape | None, out: Any, chunks: Any) -> Any:
        target = None if out is None else _destination(out)
        shape = _result_shape(recipe, size, target)
        if target is not None and chunks is not None:
            raise TypeError("a draw takes out or chunks, not both")
        if target is not None and not np.can_cast(recipe.dtype, target.dtype, "equiv"):
            raise TypeError(f"out has dtype {target.dtype}, but dtype is {recipe.dtype}")
        stream = self._claim(1)
        if shape and out is None and chunks is None and deferring.get():
            return Draw.of(recipe, shape, stream)
        try:
            if chunks is not None:
                from opskit.random.chunked import draw_lazily  # loads Dask

                return draw_lazily(recipe, shape, chunks, stream)
            target = np.empty(shape, recipe.dtype) if target is None else target
            fill(target, recipe, stream)
        except Exception:  # such as that there is no GPU, after which the caller may try the CPU
            self._give_back(*stream)
            raise
        if out is not None:
            return out
        return target[()] if size is None and not shape else target


Generator.__module__ = "opskit.random"  # the name that pickles keep


def default_rng(seed: Any = None) -> Generator:
    """`Generator(seed)`, or `seed` itself if it is a Generator already."""
    return seed if isinstance(seed, Generator) else Generator(seed)
