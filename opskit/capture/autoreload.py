"""Teaches IPython's `%autoreload` to update the fused functions that a notebook still holds."""

import sys
from typing import Any

from opskit.trace.lookups import Wrapper

_MODULE = "IPython.extensions.autoreload"


def _applies(old: object, new: object) -> bool:
    return (isinstance(old, Wrapper) or isinstance(new, Wrapper)) and callable(new)


def _update(old: Any, new: Any) -> None:
    """The edit may also have added or removed the decorator."""
    functions = (x.__wrapped__ if isinstance(x, Wrapper) else x for x in (old, new))
    sys.modules[_MODULE].update_generic(*functions)
    if isinstance(old, Wrapper):
        vars(old).update(strict=getattr(new, "strict", False), __doc__=new.__doc__)


def follow_autoreload() -> None:
    """Call it for each new fused function: a reload makes those before it updates the old ones."""
    rules = getattr(sys.modules.get(_MODULE), "UPDATE_RULES", None)
    if rules is not None and (_applies, _update) not in rules:
        rules.append((_applies, _update))
