"""Reads a ufunc's arguments as NumPy does."""

from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_operand, has_device_array

Args = tuple[Any, ...]
Keywords = dict[str, Any]
Dtypes = tuple[np.dtype, ...]

WEAK = (int, float, complex)  # Python scalars take the other operand's precision (NEP 50)
REFUSALS = (TypeError, ValueError, OverflowError)  # by which NumPy refuses a call
_KEYWORDS = {"out", "where", "casting", "order", "dtype", "signature", "subok"}
SEQUENCES = {list, tuple, range}
_ORDINARY = {np.ndarray, list, tuple, bool, *WEAK, type(None)}


class Fallback(Exception):
    """NumPy runs this call, or refuses it in its own words. The message says why."""


class NoGain(Fallback):
    """NumPy is faster for this call. That is no graph break."""


class LeftToNumpy(NoGain):
    """By opskit's own counterpart too, which therefore need not be asked."""


def overrides(operand: object) -> bool:
    """Whether `operand` takes ufunc calls over through `__array_ufunc__`."""
    kind, default = type(operand), np.ndarray.__array_ufunc__
    if kind in _ORDINARY or getattr(kind, "__array_ufunc__", default) is default:
        return False
    return not has_device_array([operand])  # CuPy's arrays run opskit's kernels too


def refuse_overrides(*operands: object) -> None:
    for operand in operands:
        if type(operand) is tuple:
            refuse_overrides(*operand)
        elif overrides(operand):
            raise Fallback(f"{type(operand).__name__} overrides __array_ufunc__")


def with_array_first(args: Args) -> Args:
    """A list takes longer to convert than to compute with, and NumPy would convert it again."""
    return (np.asarray(args[0]), *args[1:]) if args and type(args[0]) in SEQUENCES else args


def plain_output(out: Any) -> Any:
    if type(out) is tuple:
        return tuple(map(plain_output, out))
    if out is None or out is ...:
        return out
    if not (isinstance(out, np.ndarray) or has_device_array([out])):
        raise TypeError("an output is not an array")
    return as_operand(out)


def plain_mask(where: Any) -> Any:
    mask = as_operand(where, None if isinstance(where, np.ndarray) else bool)
    if mask.dtype != bool:
        np.empty(0, mask.dtype).astype(bool, casting="safe")  # raises in NumPy's words
    return mask


def _plain_input(x: Any, nin: int) -> Any:
    return x if type(x) in WEAK and nin > 1 else as_operand(x)


def unwrap(nin: int, args: Args, keywords: Keywords) -> tuple[Args, Keywords]:
    """The same call on plain ndarrays, device arrays and weak scalars."""
    where = keywords.get("where", True)
    refuse_overrides(*(x for x in args if type(x) is not tuple), keywords.get("out"), where)
    plain = dict(keywords)
    if "out" in keywords:
        plain["out"] = plain_output(keywords["out"])
    if where is not True:
        plain["where"] = plain_mask(where)
    return (*(_plain_input(x, nin) for x in args[:nin]), *map(plain_output, args[nin:])), plain


def outputs_of(nin: int, nout: int, args: Args, keywords: Keywords) -> Args:
    """One for each result, with None where it is to be allocated."""
    out = keywords.get("out", ...)
    if out is ...:
        return *args[nin:], *[None] * (nin + nout - len(args))
    return out if type(out) is tuple else (out,)


class Arguments(NamedTuple):
    inputs: list[Any]  # plain ndarrays, device arrays or weak scalars
    outputs: Args  # plain ndarrays, device arrays or None
    where: Any  # None without a mask
    rules: Keywords  # `casting` and `signature`, as `resolve_dtypes` takes them
    order: Any

    @property
    def arrays(self) -> list[Any]:
        given = (*self.inputs, *self.outputs, self.where)
        return [x for x in given if type(x) in (np.ndarray, DeviceArray)]

    @property
    def dtypes(self) -> tuple[Any, ...]:
        """For `resolve_dtypes`, which crashes on a weak scalar with `casting="equiv"`."""
        weak = () if self.rules["casting"] == "equiv" else WEAK
        inputs = [type(x) if type(x) in weak else as_operand(x).dtype for x in self.inputs]
        return *inputs, *(out if out is None else out.dtype for out in self.outputs)


def read_arguments(nin: int, nout: int, args: Args, keywords: Keywords) -> Arguments:
    """Raises one of REFUSALS, in no particular words, for a call that NumPy refuses."""
    if not nin <= len(args) <= nin + nout or not keywords.keys() <= _KEYWORDS:
        raise TypeError("the arguments do not fit the signature")
    args, keywords = unwrap(nin, args, keywords)
    outputs = outputs_of(nin, nout, args, keywords)
    if ("out" in keywords and args[nin:]) or len(outputs) != nout:
        raise TypeError("out is given twice, or has the wrong length")
    if any(out is ... or type(out) is tuple for out in outputs):
        raise TypeError("an output is not an array")
    if type(keywords.get("subok", True)) is not bool or keywords.keys() >= {"dtype", "signature"}:
        raise TypeError("subok is no bool, or both dtype and signature are given")
    rules = {"casting": keywords.get("casting", "same_kind")}
    if "signature" in keywords:
        rules["signature"] = keywords["signature"]
    elif keywords.get("dtype") is not None:
        rules["signature"] = (None,) * nin + (keywords["dtype"],) * nout
    where, order = keywords.get("where", True), keywords.get("order")
    mask = None if where is True else where
    return Arguments(list(args[:nin]), outputs, mask, rules, "K" if order is None else order)
