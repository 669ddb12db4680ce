"""Ufuncs, Python's operators, and `where`, `clip`, `round`, `astype` and `copy`."""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import BuiltinFunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from opskit.frontend import formulas, functions
from opskit.frontend.arguments import Fallback
from opskit.frontend.operators import Operator, operator_of
from opskit.frontend.policy import divides_integers
from opskit.frontend.scipy_operators import scipy_operator
from opskit.frontend.short_calls import for_short_calls
from opskit.internals.numpy_internals import ufunc_named
from opskit.ir.builder import native
from opskit.kernels.installed_numpy import RELEASE
from opskit.kernels.record import catalogue
from opskit.runtime.options import current
from opskit.schedule.forms import like
from opskit.trace.operands import ARRAYS, NUMBERS
from opskit.trace.recording import recording
from opskit.trace.rules.elementwise import apply, cast, example_of, kind_of, on_scalars, operand
from opskit.trace.symbols import Array, Scalar, Selection, array, as_dtype, integer, literal
from opskit.trace.table import ANY_SIZE, FUNCTIONS, Function, Rule, finder, rule

_ARITHMETIC = {
    "+": (operator.add, operator.iadd, np.add),
    "-": (operator.sub, operator.isub, np.subtract),
    "*": (operator.mul, operator.imul, np.multiply),
    "/": (operator.truediv, operator.itruediv, np.divide),
    "//": (operator.floordiv, operator.ifloordiv, np.floor_divide),
    "%": (operator.mod, operator.imod, np.remainder),
    "**": (operator.pow, operator.ipow, np.power),
    "<<": (operator.lshift, operator.ilshift, np.left_shift),
    ">>": (operator.rshift, operator.irshift, np.right_shift),
    "&": (operator.and_, operator.iand, np.bitwise_and),
    "|": (operator.or_, operator.ior, np.bitwise_or),
    "^": (operator.xor, operator.ixor, np.bitwise_xor),
    "<": (operator.lt, None, np.less),
    "<=": (operator.le, None, np.less_equal),
    ">": (operator.gt, None, np.greater),
    ">=": (operator.ge, None, np.greater_equal),
    "==": (operator.eq, None, np.equal),
    "!=": (operator.ne, None, np.not_equal),
}
_OTHERS = {operator.neg: np.negative, operator.pos: np.positive, operator.invert: np.invert}
_OTHERS |= {abs: np.absolute, operator.abs: np.absolute, divmod: np.divmod}  # type: ignore[dict-item]
_NO_ARRAYS = NUMBERS | {bool, list, tuple}
_MAY_BE_COMPLEX = complex, np.complexfloating, list, tuple
BY_SYMBOL: dict[str, Function] = {"@": operator.matmul, "@=": operator.imatmul}
BY_SYMBOL |= {symbol: row[0] for symbol, row in _ARITHMETIC.items()}
BY_SYMBOL |= {f"{symbol}=": row[1] for symbol, row in _ARITHMETIC.items() if row[1]}
# The rules of `reduce`, `outer` and the like, by name. Each takes the operator first.
UFUNC_METHODS: dict[str, Function] = {}


def has_array(args: Sequence[object]) -> bool:
    return any(type(x) in (Array, Selection) for x in args)


def _preference(own: Operator) -> Callable[[Sequence[Any]], bool] | None:
    """A test of whether NumPy's ufunc could answer otherwise than opskit's operator."""
    bits, divides = own._own_bits, divides_integers(own._record)

    def prefers_own(operands: Sequence[Any]) -> bool:
        has_array = is_own = False
        for x in operands:
            if type(x) in ARRAYS:
                has_array, is_own = True, is_own or x.dtype.char in bits
            elif type(x) is not float and type(x) is not int:
                is_own = is_own or issubclass(type(x), _MAY_BE_COMPLEX)
        return has_array and (
            is_own or "d" in bits or (divides and current.get().zero_division == "raise")
        )

    return prefers_own if bits or divides else None


# Python's operators. Unlike a ufunc, they take shortcuts, and have their own arithmetic on scalars.


def _power_shortcut(dtype: np.dtype, exponent: Any) -> str | None:
    """`x ** 2` is `square`, in its dtype and in its warnings. None for `power`."""
    name = None
    if type(exponent) in (int, float):
        name = operator_of(np.power)._record.operator_shortcuts.get((type(exponent), exponent))
        name = name if name == "square" or dtype.kind in "fc" else None
    if RELEASE < (2, 4) and type(exponent) in NUMBERS and exponent in (2, 1, 0.5, 0, -1):
        base = np.empty(0, dtype)  # a few exponents give `**` a dtype that neither ufunc has
        usual = ufunc_named(name)(base) if name else np.power(base, exponent)
        if (base**exponent).dtype != usual.dtype:
            return "older"
    return name


def _enter_operator(function: Function, ufunc: np.ufunc, plain: Function | None = None) -> None:
    """One that works in place has a `plain` form, which it takes for a number."""

    def record(*args: Any) -> Any:
        first, own = args[0], operator_of(ufunc)
        if plain and type(first) in (list, tuple):
            raise Fallback("a list is changed")
        if not has_array(args):
            return on_scalars(plain or function, *args)
        if ufunc is np.power and has_array([first]) and not has_array(args[1:]):
            dtype = (first.values if type(first) is Selection else first).dtype
            if (name := recording().fact(_power_shortcut, dtype, args[1])) == "older":
                raise Fallback("** has an older dtype rule")
            own, args = (operator_of(ufunc_named(name)), args[:1]) if name else (own, args)
        return apply(own, args, first if plain and has_array([first]) else None)

    def by_operator(*args: Any) -> Any:
        first, own = args[0], operator_of(ufunc)
        if type(first) not in ARRAYS:
            # A list of arrays is one only to an array: `[a, b] ** 2` is an error.
            is_pythons = isinstance(first, str | bytes) or (plain and type(first) is list)
            if is_pythons or _NO_ARRAYS.issuperset(map(type, args)):
                return function(*args)
            is_array = plain and type(first) not in NUMBERS and hasattr(first, "shape")
            return own(*args, out=first) if is_array else own(*args)
        if ufunc is np.power and (name := _power_shortcut(first.dtype, args[1])):
            if name == "older" or first.dtype.kind != "c":
                return function(*args)
            own, args = operator_of(ufunc_named(name)), args[:1]
        return own(*args, out=first) if plain else own(*args)

    facts: dict[str, Any] = {"own": by_operator, "prefers_own": _preference(operator_of(ufunc))}
    facts["for_containers"] = None if plain or ufunc.nout > 1 else lambda: function
    rule(function, inputs=0 if plain else 2, **facts)(record)


for _function, _in_place, _ufunc in _ARITHMETIC.values():
    _enter_operator(_function, _ufunc)
    if _in_place:
        _enter_operator(_in_place, _ufunc, _function)
for _function, _ufunc in _OTHERS.items():  # type: ignore[assignment]
    _enter_operator(_function, _ufunc)


# Ufuncs


def operator_for(ufunc: object) -> Operator | None:
    """opskit's counterpart of an elementwise ufunc of NumPy's or SciPy's."""
    if type(ufunc) is not np.ufunc:
        return ufunc if type(ufunc) is Operator else None
    name = ufunc.__name__
    if (record := catalogue().get(name)) and record.special:
        is_scipys = ufunc is getattr(sys.modules.get("scipy.special"), name, None)
        return scipy_operator(name) if is_scipys else None
    return operator_of(ufunc) if ufunc_named(name) is ufunc else None


def call(own: Operator, function: Function, *args: Any, out: Any = None, **keywords: Any) -> Any:
    if len(args) == own.nin + 1 and out is None and own._reference not in (np.maximum, np.minimum):
        args, out = args[:-1], args[-1]  # NumPy deprecates that for those two
    if type(out) is tuple and len(out) == 1:
        (out,) = out
    if len(args) != own.nin:
        raise Fallback(f"{own.__name__} is given outputs by position")
    if has_array([*args, out]):
        return apply(own, args, out, **keywords)
    if keywords or out is not None or own._record.variant:
        raise Fallback(f"{own.__name__} is given only scalars")
    return on_scalars(function, *args)


_rules: WeakKeyDictionary[Operator, dict[tuple[type, str], Rule]] = WeakKeyDictionary()


def _ufunc_rule(owner: Any, name: str) -> Rule | None:
    """Of a ufunc or one of its methods. The tree must not keep a user's operator alive."""
    if not (own := operator_for(owner)):
        return None
    known = _rules.setdefault(own, {})
    if (key := (type(owner), name)) not in known:
        weak: Any = ref(own)
        is_ours, is_call = owner is own, name == "__call__"

        def by_operator(*args: Any, **keywords: Any) -> Any:
            return getattr(weak(), name)(*args, **keywords)

        def record(*args: Any, **keywords: Any) -> Any:
            if is_call:
                return call(weak(), function, *args, **keywords)
            if name not in UFUNC_METHODS:
                raise Fallback(f"{weak().__name__}.{name} is not fused")
            return UFUNC_METHODS[name](weak(), *args, **keywords)

        by_operator.__name__ = own.__name__
        function = by_operator if is_ours else owner if is_call else getattr(owner, name)
        label = own.__name__ if is_call else f"{own.__name__}.{name}"
        inputs = {"__call__": own.nin, "reduce": 3, "outer": 2}.get(name, 0)
        known[key] = found = Rule(label, function, record, inputs)
        found.min_size = ANY_SIZE if name == "outer" else None
        found.own = for_short_calls(own) if is_call and not own._record.variant else by_operator
        found.prefers_own = _preference(own) if name in ("__call__", "outer") else _has_an_array
        if is_call and own.nout == 1:
            is_numpys = ufunc_named(own.__name__) is own._reference
            public = own._reference if is_numpys else None if is_ours else owner
            found.for_containers = lambda: public or weak()
        if own._record.variant:  # which may run any code, unless it is recorded
            found.inputs = -1
        elif is_call:
            FUNCTIONS[id(owner)] = found
    return known[key]


def _has_an_array(operands: Sequence[object]) -> bool:
    return not ARRAYS.isdisjoint(map(type, operands))


@finder(np.ufunc, Operator)
def _find_ufunc(function: object) -> Rule | None:
    return _ufunc_rule(function, "__call__")


@finder(BuiltinFunctionType, MethodType)
def _find_method(method: MethodType) -> Rule | None:
    owner = method.__self__
    return _ufunc_rule(owner, method.__name__) if type(owner) in (np.ufunc, Operator) else None


# NumPy's elementwise functions


def _restated(own: Function, *methods: str, **facts: Any) -> Callable[[Function], Function]:
    name = own.__name__
    return rule(own, getattr(np, name), *methods, own=own, **facts)


@_restated(functions.where, inputs=3, for_containers=lambda: np.where)
def where(condition: object, x: Any, y: Any, /) -> Any:
    operands = [*map(operand, (condition, x, y))]
    for choice in (x, y):  # NumPy casts a Python int as an int64, where an operator would round it
        if type(choice) is Scalar and choice.kind is int and abs(integer(choice)) > 2**53:
            raise Fallback("an integer is too large")
    if not has_array(operands):
        raise Fallback("where is given only scalars")
    return apply(formulas.CHOOSE, operands)


def _clip(a: object, min: Any = None, max: Any = None, out: object = None, **keywords: Any) -> Any:
    ufunc = {(True, True): np.positive, (False, True): np.maximum, (True, False): np.minimum}
    own = operator_of(ufunc.get((min is None, max is None), ufunc_named("clip")))
    bounds = [x for x in (min, max) if x is not None]
    if not has_array([a]):
        raise Fallback("a scalar is clipped")
    return call(own, np.clip, a, *bounds, out=out, **keywords)


rule(
    "clip",
    own=lambda a, min=None, max=None, *rest, **named: functions.clip(a, min, max, *rest, **named),
    inputs=3,
)(_clip)


@_restated(functions.clip, inputs=3, for_containers=lambda: np.clip)
def clip(a: object, *args: Any, **keywords: Any) -> Any:
    named = dict(zip(("a_min", "a_max", "out"), args, strict=False))
    if named.keys() & keywords.keys() or len(args) > 3:
        raise TypeError("an argument is given twice")
    named |= keywords
    bounds = [named.pop("a_min"), named.pop("a_max")] if named.keys() & {"a_min", "a_max"} else []
    return _clip(a, *bounds, **named)


@rule(np.around, own=functions.round, inputs=2)
@_restated(functions.round, "round", inputs=2)
def round(a: object, decimals: object = 0, out: None = None) -> Any:
    if out is not None or not array(a).dtype.isnative:
        raise Fallback("round has an output, or one that is byte-swapped")
    form, restated = array(a).form, functions.round.restate(example_of(a), literal(decimals))
    if restated.keywords:
        raise Fallback("round is given a dtype with metadata")
    own: Any = restated.func
    order = "K" if own is formulas.CAST or form.dtype.kind == "c" else "A"
    layout = None if own is operator_of(np.rint) else like(form, form.dtype, order)
    return apply(own, (a, *restated.args[1:]), form=layout)


@_restated(functions.astype, "astype")
def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    dtype = as_dtype(dtype)
    if type(x) is not Array and not (dtype.kind in "biufcmM" and dtype.isnative):
        raise Fallback("the result is no number, or is byte-swapped")
    if type(x) is Scalar:
        return on_scalars(partial(_as_type, dtype), x)
    if type(x) is Selection:
        return cast(x, dtype)
    if not copy and dtype == array(x).dtype:
        return x
    dtype = np.empty(0, array(x).dtype).astype(dtype).dtype if dtype.kind in "mM" else dtype
    if x.kind is np.memmap or native(dtype) is not dtype or not (x.ndim or x.form.on_device):
        raise Fallback("the result is memory-mapped or byte-swapped, or has no axes")
    return cast(x, dtype, like(x.form, dtype))


def _as_type(dtype: np.dtype, x: np.generic) -> np.generic:
    return x.astype(dtype)


@rule(np.copy, own=lambda a: functions.astype(a, a.dtype))
def copy(a: object, order: str = "K") -> Array:
    x = array(a)
    if x.kind is np.memmap or not x.dtype.isnative or order not in ("C", "F", "A", "K"):
        raise Fallback("the copy is memory-mapped or byte-swapped")
    return cast(x, x.dtype, like(x.form, x.dtype, order))


@rule("copy", own=lambda a: functions.astype(a, a.dtype))
def copy_in_c_order(a: object, order: str = "C") -> Array:
    return copy(a, order)


@rule("conj", "conjugate", inputs=1)
def conjugate(x: object) -> Any:
    kind = np.dtype(kind_of(array(x))).kind
    return x if kind in "biuf" else apply(operator_of(np.conjugate), [x])
