"""Reads a ufunc's arguments as NumPy does."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_operand, has_device_array

WEAK = (int, float, complex)  # Python scalars take the other operand's precision (NEP 50)
WANT_OUT_BY_NAME = (np.maximum, np.minimum)  # a third argument is often meant as an input
_KEYWORDS = {"out", "where", "casting", "order", "dtype", "signature", "subok"}
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_ARRAYS = (np.ndarray, DeviceArray)
_ORDINARY = {np.ndarray, list, tuple, bool, *WEAK, type(None)}


class Fallback(Exception):
    """NumPy serves this call, or refuses it in its own words. The message says why."""


def overrides(operand: object) -> bool:
    """Whether `operand` takes ufunc calls over through `__array_ufunc__`."""
    kind, default = type(operand), np.ndarray.__array_ufunc__
    if kind in _ORDINARY or getattr(kind, "__array_ufunc__", default) is default:
        return False
    return not has_device_array([operand])  # CuPy's arrays run opskit's kernels too


def refuse_overrides(*operands: object) -> None:
    for operand in operands:
        if overrides(operand):
            raise Fallback(f"{type(operand).__name__} overrides __array_ufunc__")


@dataclass
class Arguments:
    inputs: list[Any]  # plain ndarrays, device arrays or weak scalars
    outputs: list[Any]  # plain ndarrays, device arrays or None
    given: tuple[Any, ...]  # inputs and then outputs, as the caller passed them
    where: np.ndarray | None
    signature: Any
    casting: Any
    order: Any
    subok: bool
    is_typical: bool = True  # other values of the same types would take the same loop
    is_deprecated: bool = False  # by WANT_OUT_BY_NAME

    @property
    def arrays(self) -> list[Any]:
        return [x for x in (*self.inputs, *self.outputs, self.where) if type(x) in _ARRAYS]


def is_in_place(inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> bool:
    """Whether the first output is one of the inputs, as in `a += b`."""
    return id(outputs[0]) in map(id, inputs)


def _outputs(ufunc: np.ufunc, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if "out" not in keywords:
        return (*positional, *[None] * (ufunc.nout - len(positional)))
    out = keywords["out"]
    if out is ...:
        out = (None,) * ufunc.nout
    elif type(out) is not tuple:
        out = (out,)
    if positional or len(out) != ufunc.nout:
        raise TypeError("out is given twice, or has the wrong length")
    return out


def read_output(out: Any) -> Any:
    if not (out is None or isinstance(out, np.ndarray) or has_device_array([out])):
        raise TypeError("an output is not an array")
    return out if out is None else as_operand(out)


def read_mask(where: Any) -> np.ndarray | None:
    if where is True:
        return None
    if isinstance(where, np.ndarray):
        return np.asarray(where).astype(bool, casting="safe", copy=False)
    mask = as_operand(where, bool)
    if mask.dtype != bool:
        np.empty(0, mask.dtype).astype(bool, casting="safe")  # raises in NumPy's words
    return mask


def read_arguments(ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
    """Raises TypeError or ValueError, in no particular words, for a call that NumPy refuses."""
    if not ufunc.nin <= len(args) <= ufunc.nargs or not keywords.keys() <= _KEYWORDS:
        raise TypeError("the arguments do not fit the signature")
    inputs, outputs = args[: ufunc.nin], _outputs(ufunc, args[ufunc.nin :], keywords)
    where, subok = keywords.get("where", True), keywords.get("subok", True)
    refuse_overrides(*inputs, *outputs, where)
    if type(subok) is not bool or keywords.keys() >= {"dtype", "signature"}:
        raise TypeError("subok is no bool, or both dtype and signature are given")
    signature = keywords.get("signature", ())
    if keywords.get("dtype") is not None:
        signature = (None,) * ufunc.nin + (keywords["dtype"],) * ufunc.nout
    plain = [x if type(x) in WEAK and ufunc.nin > 1 else as_operand(x) for x in inputs]
    operands = plain if "signature" in keywords else within_reach(ufunc.__name__, plain)
    is_deprecated = len(args) == 3 and ufunc in WANT_OUT_BY_NAME
    return Arguments(
        operands,
        list(map(read_output, outputs)),
        (*inputs, *outputs),
        read_mask(where),
        {"signature": signature} if "signature" in keywords or signature else {},
        keywords.get("casting", "same_kind"),
        "K" if keywords.get("order") is None else keywords["order"],
        subok,
        operands is plain and not is_deprecated,
        is_deprecated,
    )


def within_reach(name: str, inputs: list[Any]) -> list[Any]:
    """A Python int may be compared with integers that cannot hold it. It acts as an infinity.

    Returns `inputs` itself if that is not the case.
    """
    if name in _COMPARISONS:
        for side in (0, 1):
            number, dtype = inputs[side], getattr(inputs[1 - side], "dtype", None)
            if type(number) is int and dtype is not None and dtype.kind in "iu":
                limits = np.iinfo(dtype)
                if not limits.min <= number <= limits.max:
                    infinity = np.inf if number > 0 else -np.inf
                    return [infinity if x is number else x for x in inputs]
    return inputs


def resolve_loop(ufunc: np.ufunc, arguments: Arguments) -> tuple[np.dtype, ...]:
    """The dtypes of the loop that NumPy would run."""
    operands = arguments.inputs
    if arguments.casting == "equiv":  # with which resolve_dtypes crashes on a weak scalar
        operands = list(map(as_operand, operands))
    dtypes = [type(x) if type(x) in WEAK else x.dtype for x in operands]
    dtypes += [out if out is None else out.dtype for out in arguments.outputs]
    loop = ufunc.resolve_dtypes(tuple(dtypes), casting=arguments.casting, **arguments.signature)
    for x, dtype in zip(operands, loop, strict=False):
        if type(x) is int and dtype.kind == "b":
            np.int64(x)  # NumPy's way to a bool, on which a huge int overflows
    return loop
