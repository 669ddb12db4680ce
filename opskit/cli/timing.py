"""Times calls side by side."""

import time
from collections.abc import Callable, Mapping

NAP = 0.005  # seconds. Linux charges a running thread only at a tick, which is mostly 4 ms.
MAX_NAPS = 50  # Intel's OpenMP spins for 0.2 s


def _wait_for_idle_threads() -> None:
    """A pool's threads spin for a while after a call, and would take a core from the next one."""
    for _ in range(MAX_NAPS):
        before = time.process_time()
        time.sleep(NAP)
        if time.process_time() - before < NAP / 2:
            return


def _best(call: Callable[[], object], budget: float) -> float:
    start = time.perf_counter()
    call()
    first = time.perf_counter() - start
    if first > 3 * budget:  # too long to need a warm-up
        return first
    batch = max(1, int(1e-4 / first))  # so that the clock's cost vanishes
    best, deadline = float("inf"), time.perf_counter() + budget
    while True:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        end = time.perf_counter()
        best = min(best, (end - start) / batch)
        if end > deadline:
            return best


def best_times(
    calls: Mapping[str, Callable[[], object]], budget: float, rounds: int = 3, rests: bool = True
) -> dict[str, float]:
    """Each call's least time in seconds, over rounds in which they take turns for `budget` each.

    A slow call has fewer turns: two at least, since the first may compile. If it `rests`, each turn
    waits for the last one's threads, which takes milliseconds.
    """
    times, spent = dict.fromkeys(calls, float("inf")), dict.fromkeys(calls, 0.0)
    for round_ in range(rounds):
        for name, call in calls.items():
            if spent[name] <= 3 * budget * rounds:
                if rests:
                    _wait_for_idle_threads()
                start = time.perf_counter()
                times[name] = min(times[name], _best(call, budget))
                spent[name] += (time.perf_counter() - start) * (round_ > 0)
    return times
