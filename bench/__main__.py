"""Times opskit beside NumPy and each installed peer, and prints how many times faster it is."""

import argparse
import importlib
import json
import pkgutil
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np

from bench import machine, suites
from bench.publish import publish
from bench.results import HEADINGS, Result, mean_cells, text_line
from bench.rows import Contest, Row, Suite
from opskit.cli.timing import best_times


def all_suites() -> list[Suite]:
    found = []
    for module in pkgutil.iter_modules(suites.__path__, "bench.suites."):
        contents = vars(importlib.import_module(module.name))
        found += contents.get("SUITES") or [contents["SUITE"]]
    return found


def check(contest: Contest) -> None:
    """A wrong answer must not post a time."""
    ours = np.array(contest.calls["opskit"]())
    if contest.tolerance == 0:
        np.testing.assert_array_equal(ours, contest.calls["numpy"]())
    elif contest.tolerance:
        theirs = contest.calls["numpy"]()
        scale = contest.tolerance * np.nanmedian(np.abs(theirs))
        np.testing.assert_allclose(ours, theirs, rtol=contest.tolerance, atol=scale)


def _measure(row: Row, args: argparse.Namespace) -> tuple[dict[str, float], int]:
    """Each contender's time, and the bytes moved."""
    contest = row.prepare(row.size)
    check(contest)
    calls = contest.calls | ({"add": contest.plain_add} if contest.plain_add else {})
    return best_times(calls, args.budget, args.rounds), contest.bytes_moved


def run(suite: Suite, args: argparse.Namespace) -> list[Result]:
    rows = [r for r in suite.rows if re.search(args.only, f"{suite.title}: {r.name} {r.size}")]
    if args.check:
        for row in rows:
            check(row.prepare(row.size))
            print(f"{suite.title}: {row.name} {row.size} agrees")
        return []
    if rows:
        print(f"\n{suite.title}\n{text_line(HEADINGS)}", flush=True)
    # Noise comes in bursts, so each row is visited again once the others have had their turn.
    visits = [[_measure(row, args) for row in rows] for _ in range(args.visits)]
    results = []
    for row, *each in zip(rows, *visits, strict=True):
        (first, moved), goals = each[0], (row.over_numpy, row.over_best)
        least = {name: min(times[name] for times, _ in each) for name in first}
        add = least.pop("add", None)
        results.append(Result(suite.title, row.name, row.size, least, moved, *goals, add))
        print(text_line(results[-1].cells()))
    if results:
        print(text_line(mean_cells(results, suite.mean_over_numpy, suite.mean_over_best)))
    return results


def run_on_cpu(args: argparse.Namespace) -> dict:
    setting = {"machine": machine.describe()}
    print(setting["machine"])
    if not args.check:
        setting["bandwidth"] = machine.bandwidths()
        print("Bandwidth: copy {copy:.0f} GB/s, add {add:.0f} GB/s".format(**setting["bandwidth"]))
    with np.errstate(all="ignore"):
        results = [result for suite in all_suites() for result in run(suite, args)]
    if args.publish:
        publish(setting, all_suites(), results)
    return {**setting, "rows": list(map(asdict, results))}


def run_on_gpu(args: argparse.Namespace) -> dict:
    try:
        from opskit.backends.cuda import driver as cuda

        cuda.require_gpu()
    except (ImportError, RuntimeError) as error:
        raise SystemExit(str(error)) from None
    from bench import device

    return device.run(args.only, args.check)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help='a regular expression for "table: row elements"'
    )
    parser.add_argument("--json", type=Path, help="write the times to this file")
    parser.add_argument("--check", action="store_true", help="compile and compare, but do not time")
    parser.add_argument("--budget", type=float, default=0.005, help="seconds for each turn")
    parser.add_argument("--rounds", type=int, default=12, help="how many turns each contender has")
    parser.add_argument("--visits", type=int, default=2, help="how often each row is timed")
    parser.add_argument("--publish", action="store_true", help="write a whole run into docs/")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    if args.publish and (args.only or args.check or args.device != "cpu"):
        parser.error("--publish needs a whole run on the CPU")
    report = run_on_gpu(args) if args.device == "cuda" else run_on_cpu(args)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
