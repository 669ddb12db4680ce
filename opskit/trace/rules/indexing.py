"""Subscripts, and assignments to them."""

import operator

from opskit.frontend.arguments import Fallback
from opskit.schedule.nodes import Input
from opskit.schedule.sizes import Slot
from opskit.trace.recording import recording
from opskit.trace.rules import gathers, selections
from opskit.trace.rules.elementwise import assign
from opskit.trace.rules.views import subscript
from opskit.trace.symbols import Array, Selection, Symbol, array
from opskit.trace.table import rule


def _is_mask(key: object) -> bool:
    return type(key) is Array and key.dtype.kind == "b"


def _is_one_element(x: Array, parts: tuple[object, ...]) -> bool:
    are_integers = all(
        part is not None and part is not ... and type(part) is not slice for part in parts
    )
    return are_integers and len(parts) == x.ndim and not x.form.on_device


@rule(operator.getitem)
def getitem(x: object, key: object) -> Symbol:
    script, x, parts = recording(), array(x), key if type(key) is tuple else (key,)
    if Selection in map(type, parts):
        raise Fallback("the length of a selection is needed")
    if _is_mask(key):
        return selections.select(x, array(key))
    if Array in map(type, parts):
        return gathers.gather(x, parts)
    if list in map(type, parts) or tuple in map(type, parts):
        raise Fallback("a gather by a list is not fused")
    if not _is_one_element(x, parts):
        return subscript(x, parts)
    if type(script.nodes[position := script.read(x)]) is not Input:
        raise Fallback("one element of a computed value is needed")
    return script.known(operator.getitem, Slot(position), parts)


@rule(operator.setitem, inputs=0)
def setitem(x: object, key: object, value: object) -> None:
    x, parts = array(x), key if type(key) is tuple else (key,)
    if _is_mask(key):
        return selections.assign(x, array(key), value)
    if not {Array, list, tuple}.isdisjoint(map(type, parts)):
        raise Fallback("a scatter is not fused")
    if _is_one_element(x, parts):
        raise Fallback("one element of a computed value is written")
    is_whole = key is ... or (type(key) is slice and key.start is key.stop is key.step is None)
    assign(x if is_whole and (x.ndim or key is ...) else subscript(x, parts), value)
