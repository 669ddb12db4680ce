"""Records Python's operators and NumPy's ufuncs, or has them evaluated."""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy import ndarray

from opskit import special
from opskit.frontend import formulas
from opskit.frontend.arguments import Args, Keywords
from opskit.frontend.calls import scalar_value
from opskit.frontend.operators import Operator, operator_of
from opskit.fusion import reductions, scalars, selections
from opskit.fusion.call_sites import setting_now
from opskit.fusion.evaluation import NATIVE, Access
from opskit.fusion.session import is_array, is_container
from opskit.fusion.steps import SMALL, Operation, Refusal, may_differ
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import ARRAYS, Tracer, form_of_operand, is_inert, is_unsettled, real
from opskit.internals.numpy_internals import ufunc_named
from opskit.kernels.installed_numpy import RELEASE

CAST = Operation(formulas.CAST)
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
    "@": (operator.matmul, operator.imatmul, np.matmul),
}
_COMPARISONS = {
    "<": (operator.lt, np.less),
    "<=": (operator.le, np.less_equal),
    ">": (operator.gt, np.greater),
    ">=": (operator.ge, np.greater_equal),
    "==": (operator.eq, np.equal),
    "!=": (operator.ne, np.not_equal),
}
_IN_PLACE: dict[Any, Any] = {in_place: plain for plain, in_place, _ in _ARITHMETIC.values()}
BY_SYMBOL: dict[str, Any] = {symbol: row[0] for symbol, row in (_ARITHMETIC | _COMPARISONS).items()}
BY_SYMBOL |= {f"{symbol}=": row[1] for symbol, row in _ARITHMETIC.items()}
# The ufunc behind each of Python's operators, as a function.
UFUNCS: dict[Any, np.ufunc] = {x: row[2] for row in _ARITHMETIC.values() for x in row[:2]}
UFUNCS |= dict(_COMPARISONS.values())
UFUNCS |= {operator.neg: np.negative, operator.pos: np.positive, operator.invert: np.invert}
UFUNCS |= {abs: np.absolute, operator.abs: np.absolute, divmod: np.divmod}
_JOINING = operator.add, operator.mul  # of sequences, whose items they only move
_OLDER_RULE = Refusal("** has an older dtype rule")
_PLAIN = (ndarray, Tracer)
_REAL_SCALARS = {bool, int, float, np.float64, np.float32, np.int64, np.int32, np.bool}


@lru_cache(256)
def operator_for(ufunc: np.ufunc | Operator) -> Operator | None:
    """opskit's counterpart of an elementwise ufunc of NumPy's or SciPy's."""
    name = ufunc.__name__
    if isinstance(ufunc, Operator):
        return ufunc
    if name in special.__all__:
        theirs = getattr(sys.modules.get("scipy.special"), name, None)
        return getattr(special, name) if ufunc is theirs else None
    return operator_of(ufunc) if ufunc_named(name) is ufunc else None


def any_on_device(trace: Trace, operands: Sequence[Any]) -> bool:
    return trace.on_device and any(
        x.form.on_device if type(x) is Tracer else trace.is_device_array(x) for x in operands
    )


def record_call(trace: Trace, ufunc: Operator, inputs: Sequence[Any], keywords: Keywords) -> Any:
    """A ufunc's call, with any keywords. Returns its results or a `Refusal`."""
    keywords = dict(keywords)
    out, where = keywords.pop("out", None), keywords.pop("where", True)
    if type(out) is tuple:
        if len(out) != 1:
            return Refusal(f"{ufunc.__name__} is given two outputs")
        out = out[0]
    if unknown := keywords.keys() - {"dtype", "casting"}:
        return Refusal(f"{ufunc.__name__} is given the keyword {unknown.pop()}")
    if not all(isinstance(x, str | type | np.dtype | None) for x in keywords.values()):
        return Refusal("a dtype is given in an unusual way")
    masked = where is not True
    if (masked and out is None) or (out is not None and ufunc.nout > 1):
        return Refusal("where= or out= is given without an output for each result")
    exponent = scalar_value(inputs[1]) if ufunc._has_shortcuts else None
    dtype_class = type(keywords.get("dtype"))
    operation = Operation(ufunc, tuple(keywords.items()), masked, exponent, dtype_class)
    return trace.record(operation, (*inputs, out, where) if masked else inputs, out)


def _on_containers(trace: Trace, function: Any, own: Operator, operands: Args) -> Any:
    """A small one costs less than its step's preview, and is recorded only for opskit's bits."""
    is_small = not any(
        type(x) is Tracer or getattr(x, "size", 0) >= trace.smallest for x in operands
    )
    is_lazy = any(getattr(x, "chunks", None) for x in operands if type(x) is not Tracer)
    if own.nout == 1 and (is_lazy or not is_small or "d" in own._own_bits):
        tracer = trace.session.record(function, operands)
        if tracer is not None:
            return tracer
    return trace.interrupt(f"{function.__name__} needs the real object", operands, trace.pending)


def _not_recorded(
    trace: Trace, plain: Any, own: Operator, args: Args, keywords: Keywords, refusal: Refusal
) -> Any:
    """`plain` is what the interpreter would call. opskit's operator has its own bits, and a GPU."""
    operands = (*args, *keywords.values())
    access = Access.WRITE if "out" in keywords else Access.READ
    if trace.observer and not trace.observer.why_not:
        trace.observer.why_not = refusal.cause or ""
    is_ordinary = all(type(x) in (*ARRAYS, Tracer, list, tuple) or is_inert(x) for x in operands)
    if any_on_device(trace, operands) or (is_ordinary and may_differ(own, args)):
        trace.activity += 1
        return trace.evaluate(own, args, keywords, access, refusal.cause, is_native=False)
    return trace.evaluate(plain, args, keywords, access, refusal.cause)


def call_ufunc(trace: Trace, ufunc: Any, method: str, args: Args, keywords: Keywords) -> Any:
    own = operator_for(ufunc)
    if own and method == "reduce" and len(args) == 1 and is_array(trace, args[0]):
        return reductions.reduce(trace, own, args[0], keywords)
    if (
        own is None
        or method != "__call__"
        or not own.nin <= len(args) <= own.nin + ("out" not in keywords)
    ):
        cause = ufunc.__name__ + f".{method}" * (method != "__call__") + " is not fused"
        is_numpys = (
            own or getattr(np, ufunc.__name__, None) is ufunc
        )  # frompyfunc's runs other code
        if (
            is_numpys
            and method in ("outer", "__call__")
            and len(args) == ufunc.nin
            and not keywords
        ):
            function = ufunc.outer if method == "outer" else ufunc
            if not (own and any_on_device(trace, args)):
                return trace.evaluate(function, args, keywords, Access.READ, cause)
        if own and any_on_device(trace, args):
            return trace.evaluate(
                getattr(own, method), args, keywords, Access.WRITE, cause, is_native=False
            )
        return trace.interrupt(cause, (*args, *keywords.values()), reads=True)
    if len(args) > own.nin:
        if own._reference in (np.maximum, np.minimum):  # for which NumPy deprecates it
            return trace.interrupt("out is given by position", args, reads=True)
        args, keywords = args[:-1], {**keywords, "out": args[-1]}
    if not any(is_array(trace, x) for x in (*args, *keywords.values())) or any(
        map(is_container, args)
    ):
        if any(map(is_container, args)) and not keywords:
            function = own._reference if type(own._reference) is np.ufunc else ufunc
            result = _on_containers(trace, function, own, args)
            return own(*map(real, args)) if result is NATIVE and own._own_bits else result
        refusal = SMALL if is_inert(args) else Refusal(_foreign_operand(args))
        return _left_to_numpy(trace, ufunc, args, keywords, refusal)
    result = record_call(trace, own, args, keywords)
    return (
        _not_recorded(trace, ufunc, own, args, keywords, result)
        if type(result) is Refusal
        else result
    )


def _foreign_operand(operands: Args) -> str | None:
    foreign = (x for x in operands if type(x) not in (*ARRAYS, Tracer) and not is_inert(x))
    return next((f"an operand is of type {type(x).__name__}" for x in foreign), None)


def _left_to_numpy(trace: Trace, ufunc: Any, args: Args, keywords: Keywords, why: Refusal) -> Any:
    """A call on scalars, or on objects that are no arrays."""
    if trace.observer and not trace.observer.why_not:
        trace.observer.why_not = why.cause or ""
    return trace.evaluate(ufunc, args, keywords, Access.WRITE if "out" in keywords else Access.READ)


class PythonOperator:
    """One of Python's operators. Unlike a ufunc, it defers to other types and takes shortcuts."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._in_place = function, function in _IN_PLACE
        self._waits = UFUNCS[function] is not np.power  # which may raise for some values
        self._own = own = operator_for(UFUNCS[function])
        self._operation = own and Operation(own)
        # Whether NumPy's answer is opskit's on real numbers, bar the option `zero_division`.
        self._is_exact = bool(own and not set(own._own_bits) - set("FD"))
        self._is_ordinary = bool(own and not own._has_shortcuts and not self._in_place)

    def _is_small(self, trace: Trace, operands: Args) -> bool:
        """A quick test for the commonest operations that the interpreter may just as well run."""
        setting, shape = setting_now(), None
        if not self._is_exact or setting.raises_on_zero or trace.observer:
            return False
        smallest = trace.smallest
        for x in operands:
            if type(x) is Tracer and type(x.value) is ndarray:
                x = x.value
            if type(x) is ndarray:
                if x.size >= smallest or x.dtype.kind == "c":
                    return False
                if shape is not None and x.shape != shape:  # they may broadcast to many elements
                    return False
                shape = x.shape
            elif type(x) not in _REAL_SCALARS:
                return False
        return True

    def _record(self, trace: Trace, operands: Args, in_place: bool) -> Any:
        assert self._own and self._operation
        if self._own._has_shortcuts:
            own, inputs = _shortcut(self._own, operands)
            if RELEASE < (2, 4) and _has_another_dtype(own, inputs, operands[1]):
                return _OLDER_RULE
            return record_call(trace, own, inputs, {"out": operands[0]} if in_place else {})
        return trace.record(self._operation, operands, operands[0] if in_place else None)

    def _on_unsettled(self, trace: Trace, operands: Args) -> Any:
        """The result, if it can wait as well."""
        if not (self._own and any(map(selections.is_selection, operands))):
            return scalars.record(trace, self._function, operands, {}) if self._waits else None
        in_place = self._in_place and not is_inert(operands[0])
        return selections.record(
            trace, operands, partial(self._record, trace, in_place=in_place), in_place
        )

    def apply(self, trace: Trace, operands: Args) -> Any:
        """The result, or NATIVE."""
        if trace.has_unsettled and any(map(is_unsettled, operands)):
            if (result := self._on_unsettled(trace, operands)) is not None:
                return result
            operands = trace.settled(operands)
        if not trace.pending and self._is_small(trace, operands):
            return NATIVE
        # The commonest steps skip the tests below.
        if self._is_ordinary and (type(operands[0]) in _PLAIN or type(operands[-1]) in _PLAIN):
            result = trace.record(self._operation, operands)  # type: ignore[arg-type]
            if type(result) is not Refusal:
                return result
        function, own, first = self._function, self._own, operands[0]
        in_place = self._in_place and not is_inert(first)  # a number is replaced, not changed
        access = Access.WRITE if in_place else Access.READ
        if not any(is_array(trace, x) for x in operands) or any(map(is_container, operands)):
            if own and not in_place and any(map(is_container, operands)):
                return _on_containers(trace, _IN_PLACE.get(function, function), own, operands)
            if not trace.pending or is_inert(operands):
                return NATIVE
            if function in _JOINING and all(type(x) in (list, tuple, int) for x in operands):
                trace.note_holder(joined := function(*operands), joined)
                return joined
            if all(type(x) in ARRAYS or is_inert(x) for x in operands):
                return trace.evaluate(function, operands, {}, access)
            return trace.interrupt(
                f"{function.__name__} runs other code", operands, any(map(is_container, operands))
            )
        if own is None or (in_place and type(first) not in ARRAYS and not is_array(trace, first)):
            return trace.evaluate(
                function, operands, {}, access, f"{function.__name__} is not fused"
            )
        if type(result := self._record(trace, operands, in_place)) is not Refusal:
            return result
        if result is _OLDER_RULE:
            return trace.evaluate(function, operands, {}, access, result.cause)
        own, inputs = _shortcut(own, operands) if own._has_shortcuts else (own, operands)
        keywords = {"out": first} if in_place else {}
        is_ordinary = all(
            type(x) in (*ARRAYS, Tracer, list, tuple) or is_inert(x) for x in operands
        )
        if any_on_device(trace, operands) or (is_ordinary and may_differ(own, inputs)):
            return _not_recorded(trace, own, own, inputs, keywords, result)
        return trace.evaluate(function, operands, {}, access, result.cause)


python_operator = cache(PythonOperator)


def _has_another_dtype(own: Operator, inputs: Args, exponent: Any) -> bool:
    """Before NumPy 2.4, a few exponents give `**` a dtype that neither ufunc has."""
    is_scalar = isinstance(exponent, int | float | np.number | ndarray) and not np.ndim(exponent)
    if not is_scalar or exponent not in (2, 1, 0.5, 0, -1):
        return False
    base = np.empty(0, form_of_operand(inputs[0]).dtype)
    return bool((base**exponent).dtype != own._reference(base, *inputs[1:]).dtype)


def _shortcut(own: Operator, operands: Args) -> tuple[Operator, Args]:
    """`x ** 2` is `square`, in its dtype and in its warnings."""
    first, last = operands
    if type(last) in (int, float):
        name = own._record.operator_shortcuts.get((type(last), last))
        if name == "square" or (name and form_of_operand(first).dtype.kind in "fc"):
            return operator_of(ufunc_named(name)), (first,)
    return own, operands
