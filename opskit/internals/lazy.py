"""`cached_property` as Python 3.12 has it.

That of 3.11 holds a lock for the whole class while it computes. It would deadlock with the
compiler's lock, and a fork on another thread would leave it held in the child.
"""

import functools
from typing import Any, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self.attrname, self.func(instance))
