"""Measured rows, and how they are printed."""

import statistics
from dataclasses import dataclass

HEADINGS: tuple[str, ...] = ("Work", "Elements", "opskit", "NumPy", "PyTorch", "numexpr", "Best")
HEADINGS += ("GB/s", "Of add", "Short of")
_NAME_WIDTH, _FIGURE_WIDTHS = 40, (9, 9, 7, 7, 7, 7, 5, 6)
LEAST_OF_ADD = 0.8


@dataclass
class Result:
    suite: str
    name: str
    size: int
    seconds: dict[str, float]
    bytes_moved: int
    over_numpy: float | None
    over_best: float | None
    add_seconds: float | None

    def ratio(self, peer: str) -> float:
        """How many times faster opskit is than `peer`, which may be "best"."""
        others = {name: time for name, time in self.seconds.items() if name != "opskit"}
        return (min(others.values()) if peer == "best" else others[peer]) / self.seconds["opskit"]

    @property
    def bandwidth(self) -> float:
        return self.bytes_moved / self.seconds["opskit"] / 1e9

    def cells(self) -> list[str]:
        time, power = self.seconds["opskit"], self.size.bit_length() - 1
        of_add = self.add_seconds and self.add_seconds / time
        missed = _missed(self.ratio("numpy"), self.over_numpy, self.ratio("best"), self.over_best)
        missed += [f"{LEAST_OF_ADD:.0%} of add"] * bool(of_add and of_add < LEAST_OF_ADD)
        return [
            self.name,
            f"2^{power}" if self.size == 2**power else f"{self.size:,}",
            f"{time * 1e6:.1f} µs" if time < 1e-3 else f"{time * 1e3:.1f} ms",
            *(
                _times(self.ratio(peer)) if peer in (*self.seconds, "best") else ""
                for peer in ("numpy", "torch", "numexpr", "best")
            ),
            f"{self.bandwidth:.0f}" if self.bytes_moved else "",
            f"{of_add:.0%}" if of_add else "",
            ", ".join(missed),
        ]


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1}f}x"


def _missed(
    numpy: float, numpy_goal: float | None, best: float, best_goal: float | None
) -> list[str]:
    goals = (numpy, numpy_goal, "NumPy"), (best, best_goal, "best")
    return [f"{goal}x {peer}" for ratio, goal, peer in goals if goal and ratio < goal]


def mean_cells(rows: list[Result], over_numpy: float | None, over_best: float | None) -> list[str]:
    numpy, best = (statistics.geometric_mean(r.ratio(p) for r in rows) for p in ("numpy", "best"))
    missed = _missed(numpy, over_numpy, best, over_best)
    return [
        "geometric mean",
        "",
        "",
        _times(numpy),
        "",
        "",
        _times(best),
        "",
        "",
        ", ".join(missed),
    ]


def text_line(cells: list[str] | tuple[str, ...]) -> str:
    name, *figures, missed = cells
    columns = map(str.rjust, figures, _FIGURE_WIDTHS)
    return "  ".join([name.ljust(_NAME_WIDTH), *columns, missed]).rstrip()
