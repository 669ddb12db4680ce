"""Writes. A pending array gets a new value. A real one is stored into when the trace runs."""

from opskit.frontend.arguments import Fallback
from opskit.schedule import index_maps
from opskit.schedule.nodes import Input, Store, Update, Window
from opskit.schedule.sizes import Size, Slot
from opskit.trace import aliasing
from opskit.trace.inputs import sharing
from opskit.trace.recording import recording
from opskit.trace.symbols import Array


def write(target: Array, value: Array, mask: int | None = None) -> None:
    """Make a fresh `value` the contents of `target`. It has the old ones outside the `mask`."""
    script, root, new = recording(), target.root.position, value.position
    old, versions = script.version(target), script.facts.versions
    region = target.window or Window(target.form, 0, index_maps.identity(target.shape), True)
    if not target.is_writeable or target.form.may_overlap_itself():
        raise Fallback("the output is read-only, or overlaps itself")
    if type(script.nodes[root]) is Input:
        if target.window and root in versions:
            raise Fallback("an array is written where a pending step writes")
        _store(Store(new, root, region, (), mask))
        if target.window:  # the whole has no value now, so whatever reads it must flush
            return
    elif target.window:
        # In `u[t + 1] = f(u[t])`, each row's update would copy the other rows.
        is_read = root < script.state.count and any(
            old in x.operands for x in script.nodes.values()
        )
        if is_read and 2 * target.form.elements < target.root.form.elements:
            raise Fallback("a small part is replaced in an array that pending steps read")
        new = script.add(Update(target.root.form, (old, new), region))
    versions[root] = new


def _store(store: Store) -> None:
    """A trace's stores are of one shape, and share no memory."""
    script, form = recording(), store.region.form
    stores, hazard = script.facts.stores, script.state.hazard
    if any(x.region.form.shape != form.shape for x in stores.values()):
        raise Fallback("the pending steps write arrays of another shape")
    if form.on_device and hazard.raises:  # NumPy cannot run them again, to stop where they fail
        raise Fallback("a write follows a step that may raise")
    earlier = stores.get(store.target)
    stores[store.target] = store._replace(
        overlaps=earlier.overlaps if earlier else _overlaps(store)
    )
    script.next.targets, script.next.hazard_before_store = tuple(stores), hazard


def _overlaps(store: Store) -> tuple[tuple[int, Size], ...]:
    script, target = recording(), Slot(store.target)
    if not script.fact(aliasing.is_writeable, target):
        raise Fallback("the output is read-only")
    others = [x for x in script.inputs() if x.position != store.target]
    found = [sharing(target, x) for x in others]
    shared = [x for x, does in zip(others, found, strict=True) if does]
    taken = {at for x in script.facts.stores.values() for at in (x.target, *dict(x.overlaps))}
    if aliasing.UNKNOWN in found or any(x.position in taken for x in shared):
        raise Fallback("the output may share memory with another array")
    return tuple(
        (x.position, Size.at(script.known(aliasing.distance, x, target).position)) for x in shared
    )
