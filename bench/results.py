"""Measured rows, and how they are printed."""

import statistics
from dataclasses import dataclass

HEADINGS = ("Work", "Elements", "opskit", "NumPy", "PyTorch", "numexpr", "Best", "GB/s", "Short of")
_WIDTHS = (40, 9, 9, 7, 7, 7, 7, 5, 0)


@dataclass
class Result:
    suite: str
    name: str
    size: int
    seconds: dict[str, float]
    bytes_moved: int
    over_numpy: float | None
    over_best: float | None

    def ratio(self, peer: str) -> float:
        """How many times faster opskit is than `peer`, which may be "best"."""
        others = {name: time for name, time in self.seconds.items() if name != "opskit"}
        return (min(others.values()) if peer == "best" else others[peer]) / self.seconds["opskit"]

    @property
    def bandwidth(self) -> float:
        return self.bytes_moved / self.seconds["opskit"] / 1e9

    def cells(self) -> list[str]:
        time, power = self.seconds["opskit"], self.size.bit_length() - 1
        return [
            self.name,
            f"2^{power}" if self.size == 2**power else f"{self.size:,}",
            f"{time * 1e6:.1f} µs" if time < 1e-3 else f"{time * 1e3:.1f} ms",
            *(
                _times(self.ratio(peer)) if peer in (*self.seconds, "best") else ""
                for peer in ("numpy", "torch", "numexpr", "best")
            ),
            f"{self.bandwidth:.0f}" if self.bytes_moved else "",
            _missed(self.ratio("numpy"), self.over_numpy, self.ratio("best"), self.over_best),
        ]


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1}f}x"


def _missed(numpy: float, numpy_goal: float | None, best: float, best_goal: float | None) -> str:
    goals = (numpy, numpy_goal, "NumPy"), (best, best_goal, "best")
    return ", ".join(f"{goal}x {peer}" for ratio, goal, peer in goals if goal and ratio < goal)


def mean_cells(rows: list[Result], over_numpy: float | None, over_best: float | None) -> list[str]:
    numpy, best = (statistics.geometric_mean(r.ratio(p) for r in rows) for p in ("numpy", "best"))
    missed = _missed(numpy, over_numpy, best, over_best)
    return ["geometric mean", "", "", _times(numpy), "", "", _times(best), "", missed]


def text_line(cells: list[str] | tuple[str, ...]) -> str:
    first, *rest = zip(cells, _WIDTHS, strict=True)
    return "  ".join([first[0].ljust(first[1]), *(cell.rjust(w) for cell, w in rest)]).rstrip()
