"""Splits a kernel's source at the functions that are `apart`, so that kernels can share them.

A part's text has only what it needs, and no name that tells which kernel it came from. So equal
loops are equal texts, and are compiled once.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from opskit.internals.numba_internals import GENERATED
from opskit.kernels.primitives import APART

_GAP = "\n\n\n"  # after the imports and after each function
_CALLED = re.compile(r"\b(\w++)\(")


class Part(NamedTuple):
    source: str  # of a function `work`
    callees: dict[str, "Part"]  # by symbol


def source_for(function: Callable[..., object]) -> str:
    """The source by which one of opskit's own functions is compiled as it stands."""
    return f"from {function.__module__} import {function.__name__} as work"


def symbol_of(name: str) -> str:
    return f"opskit_apart_{name}"


def _imports(header: str, text: str) -> str:
    used, lines = set(re.findall(r"\w+", text)), ["import numpy as np"]
    for module, names in re.findall(r"from (\S+) import (.*)", header):
        if kept := [name for name in names.split(", ") if name.split()[-1] in used]:
            lines.append(f"from {module} import {', '.join(kept)}")
    return "\n".join(lines)


@lru_cache(256)
def split(source: str) -> Part:
    header, *sections = source.split(_GAP)
    shared = {
        symbol_of(x.__name__): Part(source_for(x), {})
        for x in [*APART]
        if x.__module__ != GENERATED and re.search(rf"{x.__module__} .*\b{x.__name__}\b", header)
    }
    if "@apart" not in source:
        return Part(source, shared)
    texts = {text.partition("def ")[2].partition("(")[0]: text for text in sections}

    def part(root: str) -> Part:
        names, own, callees = [root], [], {}
        for number, name in enumerate(names):
            if number and texts[name].startswith("@apart"):
                own.append(f"@apart\ndef {name}(): ...")
                callees[symbol_of(f"helper{number}")] = part(name)
                continue
            own.append(texts[name].removeprefix("@apart\n"))
            called = dict.fromkeys(_CALLED.findall(texts[name]))
            names += [x for x in called if x in texts and x not in names]
        new = {name: f"helper{number}" for number, name in enumerate(names)} | {root: "work"}
        text = re.sub(rf"\b({'|'.join(new)})(?=\()", lambda x: new[x[1]], _GAP.join(own[::-1]))
        called = dict.fromkeys(map(symbol_of, _CALLED.findall(text)))
        callees |= {symbol: shared[symbol] for symbol in called if symbol in shared}
        return Part(_imports(header, text) + _GAP + text, callees)

    return part("work")
