"""Falling back to NumPy, which runs a call or refuses it in its own words."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opskit.backends.cuda.arrays import refuse_for_gpu, wants_gpu
from opskit.frontend.arguments import REFUSALS, Args, Fallback, Keywords, overrides
from opskit.frontend.policy import Call
from opskit.frontend.reports import with_warnings_redirected
from opskit.internals.numpy_internals import error_state
from opskit.runtime.options import Options, current
from opskit.runtime.plan_cache import Key, remember


def call_numpy(function: Callable[..., Any], args: Args, keywords: Keywords) -> Any:
    """For plain arguments. Floating-point warnings name the line that called opskit."""
    token = error_state.set(with_warnings_redirected(error_state.get()))
    try:
        return function(*args, **keywords)
    finally:
        error_state.reset(token)


def fall_back(
    function: Callable[..., Any], args: Args, keywords: Keywords, why: BaseException | str
) -> Any:
    """`call_numpy` for any arguments. A call that is meant for the GPU is refused instead."""
    if wants_gpu(current.get(), args, keywords):
        refuse_for_gpu(function, args, keywords, Fallback(why) if isinstance(why, str) else why)
    return call_on_host(function, args, keywords)


def call_on_host(function: Callable[..., Any], args: Args, keywords: Keywords) -> Any:
    if any(map(overrides, (*args, *keywords.values()))):  # which may read np.geterr()
        return function(*args, **keywords)
    return call_numpy(function, args, keywords)


def plan_once(key: Key | None, plan: Callable[..., Call], op: Any, *request: Any) -> Call | str:
    """The kernel's call that `plan` makes, or the reason why NumPy runs it, kept under `key`."""
    try:
        call = plan(op, *request)
    except Fallback as why:
        # A refusal may rest on more than a key holds, such as a read-only output.
        return remember(None if why.__cause__ else key, str(why), op._plans)
    return remember(key if key and (not key[-1] or call.plan.is_elastic) else None, call, op._plans)


@contextmanager
def planning(
    function: Callable[..., Any], args: Args, keywords: Keywords, options: Options
) -> Iterator[Options]:
    """The options to plan a call under. A refusal in the block becomes a Fallback."""
    for_gpu = wants_gpu(options, args, keywords)
    try:
        yield options._replace(engine="cuda") if for_gpu else options
    except (Fallback, *REFUSALS) as why:
        if for_gpu:
            refuse_for_gpu(function, args, keywords, why)
        if isinstance(why, Fallback):
            raise
        raise Fallback(f"the call is left to NumPy to refuse: {why}") from why
