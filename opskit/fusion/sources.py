"""Arrays that need no memory: constants, ranges and random draws."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from opskit.frontend.arguments import REFUSALS, Args, Keywords
from opskit.fusion.evaluation import Access
from opskit.fusion.forms import Form, form, form_of
from opskit.fusion.session import is_array
from opskit.fusion.steps import Fill, Fragment, shared_step
from opskit.fusion.trace import MAY_NOT_FIT, Trace, assigned_scalar
from opskit.fusion.tracer import form_of_operand, is_inert
from opskit.ir.builder import Builder
from opskit.ir.graph import NoKernelError, code_of
from opskit.random.deferred import Draw, defer
from opskit.random.fill import cost_of, drawn
from opskit.random.graphs import add_draw
from opskit.random.recipes import Method
from opskit.runtime.layouts import Shape, allocate, dense_strides, unreadable

FILLS = {np.zeros: 0, np.zeros_like: 0, np.ones: 1, np.ones_like: 1, np.empty: 0, np.empty_like: 0}
FILLS |= {np.full: None, np.full_like: None}  # type: ignore[dict-item]


def _shape(given: Any) -> Shape | None:
    listed = given if type(given) in (tuple, list) else (given,)
    is_plain = all(type(n) is int or isinstance(n, np.signedinteger) for n in listed)
    return tuple(map(int, listed)) if is_plain and min(listed, default=0) > 0 else None


def _is_recorded(trace: Trace, shape: Shape | None, dtype: np.dtype, on_device: bool) -> bool:
    try:
        code_of(dtype)
    except NoKernelError:
        return False
    size = math.prod(shape) if shape else 0
    smallest = 1 if on_device else trace.smallest
    return dtype.isnative and size >= smallest and size * dtype.itemsize < MAY_NOT_FIT


def _record(
    trace: Trace, fragment: Fragment, result: Form, call: Any, operands: Sequence[Any], like: Any
) -> Any:
    scalars = tuple(None if x.ndim else form_of(x) for x in operands)
    step = shared_step(fragment, scalars, (result,))
    return trace.record_node(step, call, list(operands), like=like)


def _dense(shape: Shape, dtype: np.dtype, order: list[int], on_device: bool = False) -> Form:
    return form(dtype, shape, dense_strides(shape, order, dtype.itemsize), on_device)


@cache
def _filling(name: str, dtype: np.dtype) -> Fragment:
    builder = Builder()
    builder.store(1, builder.scalar(0, dtype))
    return Fill(name, builder.finish(), (), 0)


def _filled(result: Form, name: str, value: np.ndarray) -> np.ndarray:
    array = allocate(result.shape, result.dtype, result.strides, name == "zeros")
    if name == "full":
        array[...] = value
    return array


def fill(trace: Trace, function: Callable[..., Any], args: Args, keywords: Keywords) -> Any:
    """`np.zeros` or one of its kin, or None. NumPy finds the layout, with two elements an axis."""
    value, rest, keywords = FILLS[function], args[1:], dict(keywords)
    if value is None and (rest or "fill_value" in keywords):
        value, *rest = rest or [keywords.pop("fill_value")]
    like, first = None, args[0] if args else None
    if function.__name__.endswith("_like"):
        if not is_array(trace, first) or type(first) is np.memmap:
            return None
        like, model = first, form_of_operand(first)
        shape = _shape(model.shape if keywords.get("shape") is None else keywords["shape"])
        small = unreadable(model.dtype, tuple(min(n, 2) for n in model.shape), model.strides)
        if shape and "shape" in keywords:
            keywords["shape"] = tuple(min(n, 2) for n in shape)
        make = partial(np.empty_like, small)
    else:
        shape = _shape(first)
        make = partial(np.empty, tuple(min(n, 2) for n in shape or ()))
        if function is np.full and is_inert(value) and (*rest, keywords.get("dtype"))[0] is None:
            if rest:
                return None
            keywords["dtype"] = np.array(value).dtype
    on_device = like is not None and model.on_device
    if not shape or (math.prod(shape) < trace.smallest and not on_device):
        return None
    if len(rest) > 2 or not is_inert((value, *rest, *keywords.values())):
        return None
    try:
        example = make(*rest, **keywords)
    except REFUSALS:
        return None
    dtype, name = example.dtype, function.__name__.removesuffix("_like").replace("ones", "full")
    scalar = assigned_scalar(value, dtype) if name == "full" else np.zeros((), dtype)
    if example.ndim > len(shape):  # the dtype had axes of its own
        return None
    if scalar is None or not _is_recorded(trace, shape, dtype, on_device):
        return None
    axes = range(len(shape))
    order = sorted(axes, key=lambda axis: (-example.strides[axis], -example.shape[axis]))
    result = _dense(shape, dtype, list(axes) if example.flags.c_contiguous else order, on_device)
    call = partial(_filled, result, name)
    return _record(trace, _filling(name, dtype), result, call, [scalar], like)


@cache
def _counting(dtype: np.dtype) -> Fragment:
    builder = Builder()
    start, step = (builder.scalar(slot, dtype) for slot in (0, 1))
    advance = builder.call("multiply", dtype, builder.cast(builder.index(), dtype), step)
    builder.store(2, builder.call("add", dtype, start, advance))
    return Fragment("arange", builder.finish(), (), 0.3)


def arange(trace: Trace, args: Args, keywords: Keywords) -> Any:
    """None unless it counts in whole numbers or from 0: NumPy may contract `start + i * step`."""
    like, dtype = keywords.get("like"), keywords.get("dtype")
    are_numbers = all(type(x) in (int, float, np.int64, np.float64) for x in args)
    if not (are_numbers and 1 <= len(args) <= 3 and keywords.keys() <= {"dtype", "like"}):
        return None
    if like is not None and not is_array(trace, like):
        return None
    on_device, call = (
        like is not None and form_of_operand(like).on_device,
        partial(np.arange, *args, dtype=dtype),
    )
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    is_whole = all(isinstance(x, int | np.int64) and abs(int(x)) < 2**53 for x in args)
    try:
        dtype = np.result_type(*args, np.intp) if dtype is None else np.dtype(dtype)
        shape = (math.ceil(float(stop - start) / float(step)),)
    except (ArithmeticError, *REFUSALS):
        return None
    is_exact = is_whole and (dtype.char != "f" or max(map(abs, args)) < 2**23)
    is_from_zero = start == 0 and math.copysign(1, start) > 0
    is_known = (dtype.char in "fd" and (is_exact or is_from_zero)) or (
        dtype.kind in "iu" and is_whole
    )
    scalars = [assigned_scalar(x, dtype) if is_known else None for x in (start, step, start + step)]
    if any(x is None for x in scalars) or not _is_recorded(trace, shape, dtype, on_device):
        return (
            None
            if like is None or on_device
            else trace.evaluate(call, (), {}, Access.READ, is_native=False)
        )
    result = _dense(shape, dtype, [0], on_device)
    return _record(trace, _counting(dtype), result, lambda *_: call(), scalars[:2], like)


@cache
def _drawing(method: Method, operands: tuple[tuple[np.dtype, bool], ...]) -> Fragment:
    builder = Builder()
    values = [
        (builder.load if is_array else builder.scalar)(slot, dtype)
        for slot, (dtype, is_array) in enumerate(operands)
    ]
    builder.store(len(values), add_draw(builder, method, builder.index(), values))
    return Fragment(method.name, graph := builder.finish(), (), 1 + cost_of(graph))


def draw(trace: Trace, function: Any, args: Args, keywords: Keywords) -> Any:
    """One of a generator's elementwise draws. It takes its place in the stream at once."""
    if trace.tape.may_raise:
        trace.interrupt("a draw follows a step that may raise")
    access = Access.READ if keywords.get("out") is None else Access.WRITE
    found = trace.evaluate(partial(defer, function), args, keywords, access, is_native=False)
    if type(found) is not Draw:
        return found
    shape, dtype, method, given = found
    call = partial(drawn, method, shape, dtype)
    if not _is_recorded(trace, shape, dtype, False):
        return call(*given)
    fragment = _drawing(method, tuple((x.dtype, x.ndim > 0) for x in given))
    return _record(
        trace, fragment, _dense(shape, dtype, list(range(len(shape)))), call, given, None
    )
