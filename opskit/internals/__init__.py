"""Every private API that opskit depends on, a module for each owner, with its reason and its check.

A release of Python, NumPy or Numba may change any of them. The result must then be a clear error.
"""

import platform
import sys
from importlib import import_module
from operator import attrgetter
from typing import Any


class LazyModule:
    """A module that is imported when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # such as a debugger's or doctest's questions
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


def unsupported(package: str, change: str) -> RuntimeError:
    version = getattr(sys.modules.get(package), "__version__", "")
    return RuntimeError(
        f"opskit does not support {package} {version} on Python {platform.python_version()}, "
        f"because {change}: upgrade opskit, or install an earlier {package}"
    )


def private(module: str, path: str) -> Any:
    """The attribute at a dotted `path` in a module that its owner is free to change."""
    package = module.partition(".")[0]
    import_module(package)  # whose absence is another matter
    try:
        return attrgetter(path)(import_module(module))
    except (AttributeError, ImportError) as error:
        raise unsupported(package, f"it has no {module}.{path}") from error
