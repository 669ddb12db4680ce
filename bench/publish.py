"""Puts a table into the data file, and writes the manual's page and its charts from that file."""

import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from bench.results import BEST, Result, Table, columns, count, speedups, times
from bench.rows import Listing, Suite
from bench.suites import all_suites

DOCS = Path(__file__).parents[1] / "docs"
LOSSES_NAMED = 3
INTRODUCTION = """\
# Benchmarks

Each figure is how many times faster opskit is than a peer; below 1 it is slower. *The best* is the
fastest peer of each row. [benchmarks.json](benchmarks.json) holds every row, with its time and the
software's versions. [A sweep of every loop](sweep.md) looks for more calls that are slower than
NumPy's. No figure is from a GPU.

```sh
pip install ".[bench]"
python -m bench "fmod int"              # prints the rows that match
python -m bench --publish "Fused jobs"  # renews those tables here; all, without a pattern
python -m bench --avx2 "^Exact"         # masks AVX-512, for opskit and the peers alike
```

- **Method:** a row's result is first compared with NumPy's. The contenders then take short turns,
  with compiled kernels, and each keeps its least time. A turn begins once the last one's threads
  have stopped spinning, since those of PyTorch and BLAS would take a core. Noise comes in bursts,
  so a row that takes under half a second is timed once more after its table's others. Operators run
  at 2^17 and 2^23 elements and write to `out=`, unless the row says otherwise. opskit uses its
  default engine.
- **Summaries** are geometric means over the rows that have the peer. A chart has a dot for each
  row, red for a loss.
- **Caveats:** the peers' answers are not always NumPy's. NumPy's float `fmod` and `remainder` call
  the C library, which is faster from glibc 2.38 on. On a virtual machine, a row moves by 10 to 20%
  between runs, and up to threefold if it is bound by memory or by page faults.
"""


def _markdown(rows: Sequence[dict[str, str]]) -> str:
    headings = list(dict.fromkeys(name for row in rows for name in row))
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)]]
    lines += [[row.get(name, "") for name in headings] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines).replace("*", r"\*")


def _setting(table: Table) -> str:
    return f"{table['machine']}, {table['vectors']}"


def _chart_name(title: str) -> str:
    return f"charts/{'-'.join(re.findall('[a-z0-9]+', title.lower()))}.svg"


def _best(result: Result) -> float:
    return speedups(result)[BEST]


def _losses(table: Table, is_one_of_several: bool) -> str:
    losses = sorted((row for row in table["rows"] if _best(row) < 1), key=_best)
    if not losses:
        return ""
    named = [
        f"{row['work']} at {count(row['elements'])}".removesuffix(" at ") + f", {times(_best(row))}"
        for row in losses[:LOSSES_NAMED]
    ]
    opening = f"Losses with {table['vectors']}" if is_one_of_several else "Losses"
    opening += ", the worst first" * (len(losses) > LOSSES_NAMED)
    return f"{opening}: {'; '.join(named)}.".replace("*", r"\*")


def _summary(table: Table) -> dict[str, str]:
    rows = table["rows"]
    cells = {"Machine": _setting(table), "Rows": str(len(rows))}
    cells["Losses"] = str(sum(_best(row) < 1 for row in rows))
    cells |= {label: times(geometric_mean(ratios)) for label, ratios in columns(rows).items()}
    if memory := [row["temporary_mib"] for row in rows if "temporary_mib" in row]:
        ours, numpy = (max(each[name] for each in memory) for name in ("opskit", "numpy"))
        cells["Most temporary memory"] = f"{ours:.1f} MiB (NumPy {numpy:.0f})"
    return cells


def _section(suite: Suite | Listing, tables: list[Table]) -> str:
    parts = [f"## {suite.title}", textwrap.fill(suite.about, 100)]
    if isinstance(suite, Listing):
        for table in tables:
            parts += [f"On {_setting(table)}:", _markdown(table["rows"])]
    else:
        parts.append(_markdown([_summary(table) for table in tables]))
        parts.append(f"![Speed-ups]({_chart_name(suite.title)})")
        parts += [textwrap.fill(_losses(table, len(tables) > 1), 100) for table in tables]
    return "".join(f"\n{part}\n" for part in parts if part)


def _labelled(label: str, table: Table) -> str:
    return f"{label}, {table['vectors']}" if "masked" in table["vectors"] else label


def _draw(title: str, tables: list[Table]) -> None:
    """The chart of one title, and the README's of all."""
    from bench.charts import draw

    caption, tables = "times faster than", [x for x in tables if "speedup" in x["rows"][0]]
    lines = {
        _labelled(label, table): ratios
        for table in tables
        if table["title"] == title
        for label, ratios in columns(table["rows"]).items()
    }
    if lines:
        draw(DOCS / _chart_name(title), {f"{caption} the peer": lines})
    every = {_labelled(table["title"], table): table["rows"] for table in tables}
    panels = {
        f"{caption} {peer}": {
            label: [speedups(row)[peer] for row in rows if len(row["speedup"]) >= fewest_peers]
            for label, rows in every.items()
        }
        for peer, fewest_peers in (("NumPy", 1), (BEST, 2))
    }
    draw(DOCS / "speedups.svg", panels)


def publish(new: Table) -> None:
    """It replaces the table of the same title and vector instructions."""
    data, suites = DOCS / "benchmarks.json", all_suites()
    known = {(x["title"], x["vectors"]): x for x in [*json.loads(data.read_text("utf-8")), new]}
    by_title = {s.title: [known[key] for key in sorted(known) if key[0] == s.title] for s in suites}
    tables = [table for each in by_title.values() for table in each]
    one_row_a_line = re.sub(r'(?<=[ \[])(?=\{"(title|[Ww]ork)")', "\n", json.dumps(tables))
    data.write_text(one_row_a_line.replace(" \n", "\n") + "\n", "utf-8")
    sections = (_section(suite, by_title[suite.title]) for suite in suites if by_title[suite.title])
    (DOCS / "benchmarks.md").write_text(INTRODUCTION + "".join(sections), "utf-8")
    _draw(new["title"], tables)
