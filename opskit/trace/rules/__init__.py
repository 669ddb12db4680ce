"""The rules, a module for each family. Importing one enters its rules in the table."""

from opskit.trace.rules import (
    descriptions,
    indexing,
    operators,
    reductions,
    scatters,
    sources,
    unfused,
    views,
)

__all__ = [
    "descriptions",
    "indexing",
    "operators",
    "reductions",
    "scatters",
    "sources",
    "unfused",
    "views",
]
