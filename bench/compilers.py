"""Puts a NumPy function to `jax.jit` and `torch.compile`."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np

from bench.measure import assert_agrees
from bench.rows import peer

Call = Callable[[], Any]


@cache
def _jitted(function: FunctionType, static: tuple[int, ...], updates: bool) -> Any:
    jax = peer("jax")
    jax.config.update("jax_enable_x64", True)
    names = function.__globals__ | {"np": jax.numpy}
    twin = FunctionType(function.__code__, names, argdefs=function.__defaults__)
    return jax.jit(twin, static_argnums=static, donate_argnums=[0] if updates else [])


def jax_call(function: FunctionType, inputs: Sequence[Any], updates: bool = False) -> Call:
    """`np` means `jax.numpy`, and arrays are on JAX's side before the clock starts.

    If it `updates` its first argument, JAX may reuse that memory for the result.
    """
    jax, static = peer("jax"), tuple(at for at, x in enumerate(inputs) if isinstance(x, int))
    jitted = _jitted(function, static, updates)
    held = [x if at in static else jax.tree.map(jax.numpy.array, x) for at, x in enumerate(inputs)]

    def call() -> Any:
        result = jax.block_until_ready(jitted(*held))
        if updates:
            held[0] = result
        return result

    return call


@cache
def _compiled(function: FunctionType) -> Any:
    return peer("torch").compile(function, fullgraph=True, dynamic=False)


def torch_call(function: FunctionType, inputs: Sequence[Any]) -> Call:
    """`torch.compile` traces NumPy code itself, and shares the arrays' memory."""
    return partial(_compiled(function), *inputs)


def checked(call: Call, expected: Any) -> Call:
    """Compiles it. A peer need not have NumPy's bits, but it must do the same work."""
    assert_agrees(call(), expected, 1e-3 if np.asarray(expected).dtype == "f" else 1e-8)
    return call
