"""Times opskit beside NumPy and each installed peer, and prints how many times faster it is."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from bench import machine, rows
from bench.measure import check, measure, result_of
from bench.publish import publish
from bench.results import Table, print_columns, print_results
from bench.rows import Listing, Row, Suite
from bench.suites import all_suites

LONGEST_REVISIT = 0.5  # seconds. The naps between three contenders' turns alone take 0.2.
MOST_LOAD = 0.1  # cores; beside a busy one, a call of PyTorch's can take a hundred times as long


def _timed(suite: Suite, chosen: list[Row], args: argparse.Namespace) -> list[dict]:
    # Noise comes in bursts, which a long visit outlasts. Short ones are repeated after the others.
    visits: list[list] = [[] for _ in chosen]
    pending = list(zip(chosen, visits, strict=True))
    for _ in range(args.visits):
        due, pending = pending, []
        for row, earlier in due:
            start, contest = time.perf_counter(), row.prepare(row.size)
            if not earlier:
                check(contest)
            earlier.append(measure(contest, args.budget, args.rounds, suite.with_memory))
            if time.perf_counter() - start < LONGEST_REVISIT:
                pending.append((row, earlier))
    return [result_of(row, each) for row, each in zip(chosen, visits, strict=True)]


def run(suite: Suite | Listing, args: argparse.Namespace) -> list[dict]:
    """Prints and returns the rows that were asked for. Only whole tables are published."""
    is_named = re.search(args.only, suite.title)
    if isinstance(suite, Listing):
        if args.check or not is_named:
            return []
        print(f"\n{suite.title}", flush=True)
        print_columns(results := suite.measure())
        return results
    if args.publish:
        chosen = list(suite.rows) if is_named else []
    else:
        named = {f"{suite.title}: {row.name} {row.size}": row for row in suite.rows}
        chosen = [row for name, row in named.items() if is_named or re.search(args.only, name)]
    if args.check:
        for row in chosen:
            check(row.prepare(row.size))
            print(f"{suite.title}: {row.name} {row.size} agrees", flush=True)
    elif chosen:
        print(f"\n{suite.title}", flush=True)
        print_results(suite, results := _timed(suite, chosen, args))
        return results
    return []


def run_on_cpu(args: argparse.Namespace) -> list[Table]:
    setting, tables = machine.describe(), []
    print(*setting.values(), sep="; ")
    for suite in all_suites():
        start, others = time.perf_counter(), machine.seconds_of_others()
        with np.errstate(all="ignore"):
            results = run(suite, args)
        if results:
            elapsed = time.perf_counter() - start
            load = round(max(0, machine.seconds_of_others() - others) / elapsed, 1)
            print(f"({elapsed:.0f} s)", flush=True)
            if load > MOST_LOAD:
                print(f"Other programs took {load} cores, which stalls the peers: time it again.")
            tables.append({"title": suite.title, **setting, "other_load": load, "rows": results})
            if args.publish:
                publish(tables[-1])
    if not tables and not args.check:
        raise SystemExit(f"no {'title' if args.publish else 'row'} matches {args.only!r}")
    return tables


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
    parser.add_argument("--json", type=Path, help="write the rows to this file")
    parser.add_argument("--check", action="store_true", help="compile and compare, but do not time")
    parser.add_argument("--budget", type=float, default=0.003, help="seconds for each turn")
    parser.add_argument("--rounds", type=int, default=6, help="how many turns each contender has")
    parser.add_argument("--visits", type=int, default=2, help="how often a quick row is timed")
    parser.add_argument("--publish", action="store_true", help="write whole tables into docs/")
    parser.add_argument("--avx2", action="store_true", help="mask AVX-512 for every contender")
    parser.add_argument("--no-peers", action="store_true", help="time only opskit and NumPy")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    if args.publish and (args.check or args.no_peers or args.device != "cpu"):
        parser.error("--publish needs a timed run on the CPU, with the peers")
    if args.avx2 and not machine.is_masked():  # the libraries read these as they are imported
        command = [sys.executable, *sys.orig_argv[1:]]
        sys.exit(subprocess.call(command, env=os.environ | machine.WITHOUT_AVX512))
    if args.no_peers:
        rows.left_out.update(rows.RIVALS)
    report = run_on_gpu(args) if args.device == "cuda" else run_on_cpu(args)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
