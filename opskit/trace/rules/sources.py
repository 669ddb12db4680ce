"""Arrays that need no memory: constants, ranges and random draws."""

import math
from functools import cache
from typing import Any

import numpy as np

from opskit.frontend.arguments import NoGain
from opskit.ir.builder import Builder
from opskit.ir.graph import code_of
from opskit.random.fill import cost_of, drawn
from opskit.random.graphs import add_draw
from opskit.random.recipes import Method
from opskit.schedule.forms import Form, dense, like
from opskit.schedule.nodes import Contents, Fragment
from opskit.schedule.sizes import product
from opskit.trace.recording import MAY_NOT_FIT, recording
from opskit.trace.rules.elementwise import assigned, converted, filled, kind_of
from opskit.trace.rules.views import shape_of
from opskit.trace.symbols import Array, array, as_dtype, integer
from opskit.trace.table import ANY_SIZE, Rule, rule


def new_form(shape: object, dtype: Any, order: object = "C", on_device: bool = False) -> Form:
    script, extents = recording(), shape_of(shape)
    script.require_work(product(extents))
    if not extents or min(extents) <= 0 or order not in ("C", "F"):
        raise NoGain("the array is empty, or has no axes")
    dtype, axes = as_dtype(dtype), range(len(extents))
    if not dtype.isnative or not code_of(dtype) or product(extents) * dtype.itemsize >= MAY_NOT_FIT:
        raise NoGain("the array is byte-swapped, or may not fit into memory")
    return dense(
        dtype, tuple(map(script.extent, extents)), axes if order == "C" else axes[::-1], on_device
    )


def _form_like(x: object, dtype: Any = None, order: str = "K", *, shape: object = None) -> Form:
    model = array(x).form
    if array(x).kind is np.memmap or order not in ("C", "F", "A", "K"):
        raise NoGain("the array is memory-mapped")
    dtype = model.dtype if dtype is None else dtype
    form = new_form(model.shape if shape is None else shape, dtype, "C", model.on_device)
    if shape is not None and order != "C":
        raise NoGain("the array takes its order from one of another shape")
    return form if shape is not None else like(model, form.dtype, order)


def _enter_fill(name: str, value: int, contents: Contents | None) -> None:
    def by_shape(shape: object, dtype: Any = None, order: object = "C") -> Array:
        return filled(new_form(shape, dtype, order), value, contents)

    def by_model(x: object, *args: Any, **keywords: Any) -> Array:
        return filled(_form_like(x, *args, **keywords), value, contents)

    rule(getattr(np, name), min_size=ANY_SIZE)(by_shape)
    rule(getattr(np, f"{name}_like"))(by_model)


_enter_fill("zeros", 0, Contents.ZEROS)
_enter_fill("empty", 0, Contents.ANYTHING)
_enter_fill("ones", 1, None)


@rule(np.full, min_size=ANY_SIZE)
def full(shape: object, fill_value: object, dtype: Any = None, order: object = "C") -> Array:
    return filled(
        new_form(shape, kind_of(fill_value) if dtype is None else dtype, order), fill_value
    )


@rule(np.full_like)
def full_like(a: object, fill_value: object, *args: Any, **keywords: Any) -> Array:
    return filled(_form_like(a, *args, **keywords), fill_value)


@cache
def _counting(dtype: np.dtype) -> Fragment:
    builder = Builder()
    start, step = (builder.scalar(slot, dtype) for slot in (0, 1))
    advance = builder.call("multiply", dtype, builder.cast(builder.index(), dtype), step)
    builder.store(2, builder.call("add", dtype, start, advance))
    return Fragment("arange", builder.finish(), (), 0.3)


def counting(start: object, step: object, form: Form) -> Array:
    numbers = [recording().number(x, form.dtype, assigned) for x in (start, step)]
    return recording().step(_counting(form.dtype), numbers, form)[0]


def _length(start: float, stop: float, step: float) -> int:
    return math.ceil(float(stop - start) / float(step))


def _is_predictable(dtype: np.dtype, start: float, stop: float, step: float) -> bool:
    """It must count in whole numbers or from 0, since NumPy may contract `start + i * step`."""
    limit = 2**23 if dtype.char == "f" else 2**53
    is_whole = all(
        isinstance(x, int | np.int64) and abs(int(x)) < limit for x in (start, stop, step)
    )
    is_from_zero = dtype.char in "fd" and start == 0 and math.copysign(1, start) > 0
    fits = assigned(start + step, dtype) is not None
    return fits and dtype.char in "bBhHiIlLqQfd" and (is_whole or is_from_zero)


@rule(np.arange, min_size=ANY_SIZE)
def arange(*args: Any, dtype: Any = None) -> Array:
    script, kinds = recording(), [np.dtype(kind_of(x)) for x in args]
    if not (1 <= len(args) <= 3 and all(kind.char in "lqd" for kind in kinds)):
        raise NoGain("the range is of an unusual type")
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    length = integer(script.known(_length, start, stop, step))
    form = new_form(length, np.result_type(*kinds, np.intp) if dtype is None else dtype)
    if not script.fact(_is_predictable, form.dtype, start, stop, step):
        raise NoGain("NumPy may round the range in its own way")
    return counting(start, step, form)


@cache
def _drawing(method: Method, operands: tuple[tuple[np.dtype, bool], ...]) -> Fragment:
    builder = Builder()
    values = [
        (builder.load if is_array else builder.scalar)(slot, dtype)
        for slot, (dtype, is_array) in enumerate(operands)
    ]
    builder.store(len(values), add_draw(builder, method, builder.index(), values))
    return Fragment(method.name, graph := builder.finish(), (), 1 + cost_of(graph))


def _record_draw(method: Method, shape: object, dtype: np.dtype, *given: Any) -> Array:
    script, form = recording(), new_form(shape, dtype)
    fragment = _drawing(method, tuple((x.dtype, type(x) is Array) for x in given))
    operands = [x if type(x) is Array else script.number(x, x.dtype, converted) for x in given]
    return script.step(fragment, operands, form)[0]


def _draw(method: Method, shape: tuple[int, ...], dtype: np.dtype, *given: object) -> np.ndarray:
    return drawn(method, shape, dtype, *map(np.asarray, given))


# Of a draw that has taken its place in its generator's stream.
DRAW = Rule("a draw", _draw, _record_draw, min_size=ANY_SIZE, own=_draw, prefers_own=bool)
