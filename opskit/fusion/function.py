"""The two names that pickles of format 1 call."""

from types import FunctionType
from typing import Any

from opskit.capture.function import Fused, unpickle_fused


def _of_main(name: str, function: FunctionType, strict: bool) -> Fused[Any, Any]:
    return unpickle_fused(function, strict, name)
