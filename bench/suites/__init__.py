"""One table of the benchmark in each module, as `SUITE`, or several as `SUITES`."""

import importlib
import pkgutil

from bench.rows import Listing, Suite


def all_suites() -> list[Suite | Listing]:
    found = []
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        contents = vars(importlib.import_module(module.name))
        found += contents.get("SUITES") or [contents["SUITE"]]
    return sorted(found, key=lambda suite: isinstance(suite, Listing))
