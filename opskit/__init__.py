"""Drop-in NumPy operators with NumPy's answers, on every core and on the GPU."""

from opskit import random, special
from opskit.acceleration.switch import accelerate
from opskit.backends.cpu import threads as _threads  # noqa: F401  must see every fork
from opskit.explaining import explain
from opskit.frontend.functions import astype, clip, round, where
from opskit.frontend.operators import numpy_operators as _numpy_operators
from opskit.fusion.breaks import FusionError
from opskit.fusion.function import fuse
from opskit.runtime.options import options

__version__ = "0.1.0"

_operators = {**_numpy_operators(), "div": _numpy_operators()["divide"]}
globals().update(_operators)

__all__ = ["astype", "clip", "explain", "options", "random", "round", "special", "where"]
__all__ += ["FusionError", "accelerate", "fuse", *sorted(_operators)]
