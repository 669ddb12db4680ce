"""`opskit.explain`, for operators and fused functions alike."""

from typing import Any

from opskit.frontend.explain import Explanation, explain_call
from opskit.fusion.explain import explain_fused
from opskit.fusion.function import Fused


def explain(op: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which engine and loop `op(*args, **kwargs)` would run and why, with the kernel's source.

    No argument is written. A fused function is run on copies; otherwise nothing is compiled.
    """
    return (explain_fused if isinstance(op, Fused) else explain_call)(op, *args, **kwargs)
