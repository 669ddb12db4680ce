"""Writes a whole run into the manual: docs/benchmarks.md and the README's chart."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from bench import busy, compile_time, scaling
from bench.results import HEADINGS, Result, mean_cells
from bench.rows import Suite

DOCS = Path(__file__).parents[1] / "docs"
INTRODUCTION = """\
# Benchmarks

`python -m bench --publish` writes this page and the README's chart from one run, after
`pip install ".[bench]"`. `python -m bench PATTERN` runs some rows, and `--json FILE` keeps the
times. [A sweep of every loop](sweep.md) looks for calls that are slower than NumPy's. No figure
here is from a GPU.

- **Machine:** {machine}.
- **Memory:** a plain copy of 2^23 float64 on all threads moves {copy:.0f} GB/s, and a plain add
  {add:.0f} GB/s.
- **Method:** a row's result is first compared with NumPy's. The contenders then take up to twelve
  short turns each, with compiled kernels, on two separate visits, and each keeps its least time.
  Operators write to `out=` unless the row says otherwise, and opskit uses its default engine.
- **Columns:** how many times faster opskit is than each peer, and than the best of them. Below 1
  it is slower. GB/s counts each operand once. *Of add* is opskit's bandwidth over that of a plain
  add on all threads, which takes its turns on the same arrays. *Short of* names a missed target.
- **Caveats:** PyTorch's and numexpr's answers are not always NumPy's. NumPy's float `fmod` and
  `remainder` call the C library, which is faster from glibc 2.38 on. On a virtual machine, a row
  moves by 10 to 20% between runs, and up to twofold if it is bound by memory or by page errors.
"""
SCALING = """
## Growth with size

`python -m bench.scaling` times one call on float64 arrays against ten calls on their tenths.
Memory is the peak that `tracemalloc` sees during a call, its result included.

"""
BUSY = """
## Beside busy processes

`python -m bench.busy` gives the speed-up over NumPy while other processes spin on one core, and on
all. These are ratios of total times, so every stall counts.

"""
FIRST_CALLS = """
## First calls

`python -m bench.compile_time` runs each row in a fresh process with an empty cache. The unit is the
time that Numba, once warmed up, takes there to compile a parallel ufunc of `x * y + 1`. All times
are the calling thread's processor time. A process's first kernel also compiles the launcher.

"""


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    ruled = [rows[0], ["---", *["--:"] * (len(rows[0]) - 1)], *rows[1:]]
    return "".join(f"| {' | '.join(row)} |\n" for row in ruled).replace("*", r"\*")


def _table(suite: Suite, results: list[Result]) -> str:
    rows = [HEADINGS, *(result.cells() for result in results)]
    rows.append(mean_cells(results, suite.mean_over_numpy, suite.mean_over_best))
    used = [at for at in range(len(HEADINGS)) if any(row[at] for row in rows[1:])]
    if all(len(result.seconds) == 2 for result in results):
        used.remove(HEADINGS.index("Best"))
    return f"\n## {suite.title}\n\n" + _markdown([[row[at] for at in used] for row in rows])


def _chart(tables: dict[str, list[Result]]) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.27 * len(tables) + 1.1), layout="constrained")
    sides = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    titles = {"numpy": "times faster than NumPy", "best": "than the best peer"}
    for axes, (peer, title) in zip(sides, titles.items(), strict=True):
        for line, results in enumerate(tables.values()):
            ratios = [r.ratio(peer) for r in results if peer == "numpy" or len(r.seconds) > 2]
            colours = ["#1f6fb2" if ratio >= 1 else "#d1495b" for ratio in ratios]
            axes.scatter(ratios, [line] * len(ratios), 16, colours, alpha=0.6, linewidths=0)
        axes.axvline(1, color="0.3", linewidth=0.8)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set_xlabel(title, fontsize=9)
        axes.grid(axis="y", color="0.92")
        axes.set_axisbelow(True)
    sides[0].set_yticks(range(len(tables)), list(tables), fontsize=9)
    sides[0].invert_yaxis()
    figure.suptitle("One dot for each row of the benchmark; red is slower", fontsize=10)
    with mpl.rc_context({"svg.hashsalt": "opskit", "svg.fonttype": "none"}):
        figure.savefig(DOCS / "speedups.svg", metadata={"Date": None})


def publish(setting: dict, suites: list[Suite], results: list[Result]) -> None:
    tables = {title: list(rows) for title, rows in groupby(results, lambda result: result.suite)}
    page = INTRODUCTION.format(machine=setting["machine"], **setting["bandwidth"])
    page += "".join(_table(suite, tables[suite.title]) for suite in suites if suite.title in tables)
    page += BUSY + _markdown(busy.table()) + SCALING + _markdown(scaling.table())
    page += FIRST_CALLS + _markdown(compile_time.table())
    (DOCS / "benchmarks.md").write_text(page, encoding="utf-8")
    _chart(tables)
