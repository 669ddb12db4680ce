"""One elementwise step: the graph that the unfused operator would run, on its results' forms."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opskit.frontend import formulas
from opskit.frontend.arguments import Fallback, NoGain
from opskit.frontend.calls import plan_call
from opskit.frontend.operators import Operator, operator_of
from opskit.internals.numpy_internals import error_state
from opskit.ir.builder import Builder, native
from opskit.runtime.options import Options
from opskit.schedule.forms import Form, axis_order, broadcast_shape, dense, like
from opskit.schedule.nodes import Contents, Fragment, Input, Step
from opskit.schedule.sizes import Size, Slot, hint
from opskit.trace.inputs import known_array
from opskit.trace.operands import NUMBERS, TIMES
from opskit.trace.recording import recording
from opskit.trace.symbols import NEEDS_REDUCTION, Array, Scalar, Selection, Symbol, array, as_dtype
from opskit.trace.writes import write

BOOL = np.dtype(bool)
MAX_SELECTED_COST = 16  # NumPy's ns for an element of a selection's steps: few may be selected
ORDINARY = 5  # an operand for which no operator has a shortcut
Kind = type | np.dtype  # of an operand: a Python number's type, or a dtype
_ALWAYS_A_KERNEL = Options("serial", None, "numpy")

with np.errstate(all="ignore", over="raise", invalid="raise"):
    _CHECKED = error_state.get()


def converted(scalar: object, dtype: np.dtype) -> np.ndarray | None:
    """As a ufunc's operand. None where NumPy would warn, so that the warning keeps its turn."""
    token = error_state.set(_CHECKED)
    try:
        return np.array(scalar, dtype)
    except (ArithmeticError, TypeError, ValueError):
        return None
    finally:
        error_state.reset(token)


def assigned(value: Any, dtype: np.dtype) -> np.ndarray | None:
    """As assignment converts it, or None if that is no simple matter."""
    kind = type(value)
    if dtype.kind in "mM":
        is_simple = kind is dtype.type and np.datetime_data(dtype)[0] != "generic"
    else:
        is_complex = issubclass(kind, complex | np.complexfloating)
        is_simple = (kind in NUMBERS or kind is bool) and (dtype.kind == "c" or not is_complex)
        if is_simple and dtype.kind in "iu" and isinstance(value, np.generic):
            value = value.item()  # some kinds of assignment check its range
    return converted(value, dtype) if is_simple else None


def _are_numbers(x: Any) -> bool:
    return all(map(_are_numbers, x)) if type(x) in (list, tuple) else type(x) in (Scalar, bool)


def operand(x: object) -> object:
    """An array, a selection or a number. A list of numbers becomes an array."""
    if type(x) in (list, tuple) and _are_numbers(x):
        return known_array(np.array, x)
    if not (isinstance(x, Symbol | Size | bool) or type(x) in NUMBERS or type(x) in TIMES):
        raise Fallback(f"an operand is of type {type(x).__name__}")
    return x


def kind_of(x: Any) -> Kind:
    if isinstance(x, Scalar):
        return BOOL if x.kind is bool else x.kind
    if isinstance(x, Array | np.generic):
        return x.dtype
    return int if type(x) is Size else BOOL if type(x) is bool else type(x)


def example_of(x: object, value: complex = 1) -> Any:
    """Of one element. An array is no vector, which may be cast ahead of the loop."""
    if isinstance(kind := kind_of(x), type):
        return kind(value)
    example = np.full((1, 1) if type(x) is Array else (), value).astype(kind)
    return example if type(x) is Array else example[()]


class Loop(NamedTuple):
    fragment: Fragment
    scalars: dict[int, np.dtype]  # what each scalar operand is converted to
    results: tuple[np.dtype, ...]


_loops: WeakKeyDictionary[Operator, dict[object, Loop]] = WeakKeyDictionary()


def _identity(x: Any) -> object:
    """Equality of dtypes overlooks metadata, and tells no long from long long."""
    if isinstance(x, np.ndarray | np.generic):
        return _identity(x.dtype), x.ndim
    if isinstance(x, np.dtype):
        return x, type(x), id(x) if x.metadata else 0
    return type(x), x


def _loop(
    operator: Operator, inputs: Sequence[object], keywords: dict[str, Any], last: complex
) -> Loop:
    """What the front end makes of the call, if the `last` operand has that value."""
    examples = (*map(example_of, inputs[:-1]), example_of(inputs[-1], last))
    keywords = {name: example_of(x) if type(x) is Array else x for name, x in keywords.items()}
    key = *map(_identity, (*examples, *keywords.values())), *keywords, last
    known = _loops.setdefault(operator, {})
    if key not in known:
        call = plan_call(operator, examples, keywords, _ALWAYS_A_KERNEL)
        if call.discards_imaginary:
            raise Fallback("a cast discards the imaginary part")
        fragment = Fragment(operator.__name__, call.graph, call.steps, call.cost)
        scalars: dict[int, Any] = dict(enumerate(map(np.result_type, examples)))
        scalars.update(call.conversions)
        known[key] = Loop(fragment, scalars, tuple(call.graph.outputs.values()))
    return known[key]


def _loop_for(operator: Operator, inputs: Sequence[object], keywords: dict[str, Any]) -> Loop:
    """A few exponents stand for another operator, such as 2 for `square`."""
    loop, last = _loop(operator, inputs, keywords, ORDINARY), inputs[-1]
    if not operator.is_pure:
        raise Fallback(f"{operator.__name__} may give another answer each time")
    if not operator._has_shortcuts or (type(last) is Array and last.ndim):
        return loop
    if type(last) is Array:
        raise Fallback("the exponent is an array with no axes")
    special = {x for kernel in operator._record.kernels.values() for x in kernel.shortcuts}
    value = recording().fact(_shortcut, last, loop.scalars[len(inputs) - 1], frozenset(special))
    return loop if value is None else _loop(operator, inputs, keywords, value)


def _shortcut(exponent: complex, dtype: np.dtype, special: frozenset[float]) -> complex | None:
    value = exponent if dtype.char == "d" else converted(exponent, dtype)
    return found.real if value is not None and (found := complex(value)) in special else None


@lru_cache(4096)
def _masked(fragment: Fragment, count: int, keeps_old: bool) -> Fragment:
    """Of `count` operands. It reports no errors outside a mask, which follows them.

    If it `keeps_old`, that is a ufunc's `where`, and the output's old value follows the mask.
    """
    builder, graph = Builder(), fragment.graph
    inputs = {at: builder.load(at, dtype) for at, dtype in graph.loads.items() if at < count}
    inputs |= {at: builder.scalar(at, dtype) for at, dtype in graph.scalars.items()}
    mask = builder.load(count, BOOL)
    if keeps_old:
        inputs |= {count + 1: mask, count: builder.load(count + 1, graph.outputs[count])}
        (new,) = builder.splice(graph, inputs)
        builder.step = -1
        builder.store(count + 2, builder.call("where", new.dtype, mask, new, inputs[count]))
    else:
        builder.mask = mask
        builder.store(count + 1, *builder.splice(graph, inputs))
    return Fragment(fragment.name, builder.finish(), fragment.names, fragment.cost)


def value_form(target: Array) -> Form:
    """Of a value that is to be written into `target`."""
    is_own_buffer = not target.window and type(recording().nodes[target.position]) is not Input
    return target.form if is_own_buffer else like(target.form, native(target.dtype))


def apply(
    operator: Operator,
    inputs: Sequence[object],
    out: object = None,
    where: object = True,
    form: Form | None = None,
    **keywords: object,
) -> Any:
    """A ufunc's call with an array among its operands. `form` overrides the result's layout."""
    script, inputs = recording(), [*map(operand, inputs)]
    if Selection in map(type, inputs):
        return _on_selections(operator, inputs, out, where, keywords)
    if where is not True and (out is None or array(where).dtype != BOOL):
        raise Fallback("where= is given without out=, or is not boolean")
    if unknown := keywords.keys() - {"dtype", "casting"}:
        raise Fallback(f"{operator.__name__} is given the keyword {unknown.pop()}")
    as_dtype(keywords.get("dtype"))
    named = {} if out is None else {"out": array(out)}
    named |= {} if where is True else {"where": array(where)}
    forms = [x.form for x in (*inputs, *named.values()) if type(x) is Array]
    shape, on_device = broadcast_shape(*(x.shape for x in forms)), forms[0].on_device
    if any(x.on_device != on_device for x in forms):
        raise Fallback("host and device arrays are mixed")
    if not (shape or on_device or named):
        raise NoGain("the arrays have no axes")
    if named and (named["out"].shape != shape or operator.nout > 1):
        raise Fallback("the output has another shape, or is not the only one")
    loop = _loop_for(operator, inputs, keywords | named)
    operands: list[Array | int] = [
        x if type(x) is Array else script.number(x, loop.scalars[slot], converted)
        for slot, x in enumerate(inputs)
        if slot < min(loop.fragment.graph.outputs)
    ]
    if not named:
        order = axis_order(*forms)
        results = [form or dense(x, shape, order, on_device) for x in loop.results]
        found = script.step(loop.fragment, operands, *results)
        return tuple(found) if len(found) > 1 else found[0]
    target, fragment = named["out"], loop.fragment
    if where is not True:
        fragment = _masked(fragment, len(operands), True)
        operands += [named["where"], target]
    (value,) = script.step(fragment, operands, value_form(target))
    store(target, value, named.get("where"))
    return out


def store(target: Array, value: Array, mask: Array | None = None) -> None:
    """`value` has the old contents outside the `mask`. Another thread may be writing those."""
    script = recording()
    earlier = script.facts.stores.get(target.root.position)
    if mask is None or (earlier and earlier.mask is None):
        return write(target, value)
    position = script.read(mask)
    if earlier and earlier.mask is not None and earlier.mask != position:
        either = _loop(operator_of(np.logical_or), [mask, mask], {}, 1).fragment
        (both,) = script.step(either, [position, earlier.mask], like(value.form, BOOL))
        position = both.position
    write(target, value, position)


def _on_selections(
    operator: Operator, inputs: list[Any], out: object, where: object, keywords: dict[str, object]
) -> Selection:
    """It is computed for every element, and reports only for those of the mask."""
    script, (first, *others) = recording(), [x for x in inputs if type(x) is Selection]
    is_plain = where is True and not keywords and (out is None or out is inputs[0] is first)
    are_alike = all((x.key, x.values.ndim) == (first.key, first.values.ndim) for x in others)
    if not (is_plain and are_alike) or Array in map(type, inputs):
        raise Fallback("a selection meets another length")
    inputs = [x.values if type(x) is Selection else x for x in inputs]
    loop = _loop_for(operator, inputs, {} if out is None else {"out": first.values})
    fragment, mask = loop.fragment, script.read(first.mask)
    steps = (x for x in script.nodes.values() if type(x) is Step and mask in x.operands)
    if fragment.may_refuse or len(loop.results) > 1 or script.setting.raises_on_zero:
        raise Fallback("a step on a selection may raise")
    if (
        first.mask.ndim < first.values.ndim
        or sum(x.fragment.cost for x in steps) + fragment.cost > MAX_SELECTED_COST
    ):
        raise Fallback("a selection is of rows, or its steps cost too much for every element")
    operands: list[Array | int] = [
        x if type(x) is Array else script.number(x, loop.scalars[slot], converted)
        for slot, x in enumerate(inputs[: min(fragment.graph.outputs)])
    ]
    form = like(first.values.form, loop.results[0])
    (values,) = script.step(_masked(fragment, len(operands), False), [*operands, mask], form)
    if out is not None:
        write(first.values, values)
        return first
    return script.variable(
        Selection(script.add(None), values, first.mask, first.key, None, first.source_mask)
    )


def cast(x: object, dtype: np.dtype, form: Form | None = None) -> Any:
    return apply(formulas.CAST, (x, np.zeros((), dtype)[()]), form=form)


@cache
def _packing(dtype: np.dtype) -> Fragment:
    builder = Builder()
    builder.store(1, builder.load(0, dtype))
    return Fragment("astype", builder.finish(), is_stored=True)


def packed(x: Array) -> Array:
    """A copy in C order that is really made, for a loop that reads it again and again."""
    if x.form.on_device:  # whose threads share what they read
        return x
    dtype = native(x.dtype)
    return recording().step(_packing(dtype), [x], like(x.form, dtype, "C"))[0]


@cache
def _filling(dtype: np.dtype, contents: Contents | None) -> Fragment:
    builder = Builder()
    builder.store(1, builder.scalar(0, dtype))
    return Fragment(
        contents.name.lower() if contents else "full", builder.finish(), (), 0, contents
    )


def filled(form: Form, value: object, contents: Contents | None = None) -> Array:
    script = recording()
    number = script.number(operand(value), form.dtype, converted if contents else assigned)
    return script.step(_filling(form.dtype, contents), [number], form)[0]


def _assigned_items(items: object, dtype: np.dtype) -> np.ndarray:
    if (found := converted(items, dtype)) is None:
        raise ValueError("an item does not fit the array's dtype")
    return found


def assigned_operand(x: object, dtype: np.dtype) -> object:
    """Assignment converts each item of a list by itself, and checks its range."""
    if type(x) in (list, tuple) and _are_numbers(x):
        return known_array(_assigned_items, x, dtype)
    return operand(x)


def assign(target: Array, value: object) -> None:
    """`target[...] = value`."""
    value, form = assigned_operand(value, native(target.dtype)), value_form(target)
    if type(value) is not Array:
        return store(target, filled(form, value))
    script, root = recording(), target.root.position
    if value.root.position == root and value.window == target.window and target.is_writeable:
        is_computed = script.version(value) != root or type(script.nodes[root]) is not Input
        if is_computed:  # how `x[1:] += y` ends
            return None
    apply(formulas.CAST, (value, np.zeros((), form.dtype)[()]), target, casting="unsafe")


def on_scalars(function: Callable[..., Any], *args: object) -> Scalar:
    """NumPy's own arithmetic on scalars. It waits if they do, so that reductions share a pass."""
    script, args = recording(), tuple(map(operand, args))
    if not any(type(x) is Scalar and not x.is_known for x in args):
        return script.known(function, *args)
    samples = [example_of(x) if type(x) is Scalar and not x.is_known else x for x in args]
    with np.errstate(all="ignore"):
        result = function(*hint(samples))
    is_fallible = "pow" in getattr(function, "__name__", "") and np.result_type(result).kind in "iu"
    is_timed = any(np.result_type(kind_of(x)).kind in "mM" for x in args)
    if not isinstance(result, np.generic) or is_fallible or (is_timed and result.dtype != BOOL):
        raise Fallback(NEEDS_REDUCTION)
    if any(isinstance(x, Slot | Size) and kind_of(x) is int for x in samples):
        script.fact(_takes, function, *samples)  # a Python int may not fit the other's dtype
    script.checks(result.dtype != BOOL, False)
    position = script.on_host(function, args, Form(result.dtype))
    return script.variable(Scalar(position, result.dtype, False))


def _takes(function: Callable[..., object], *args: object) -> bool:
    token = error_state.set(_SILENT)
    try:
        return function(*args) is not None
    finally:
        error_state.reset(token)


with np.errstate(all="ignore"):
    _SILENT = error_state.get()
