"""Measure the worst error of every transcendental loop, and write the table in docs/accuracy.md.

Run from the repository's root: `python -m scripts.measure_accuracy [FUNCTION ...]`. Results are
kept under build/, so a later run resumes, and repeats only the loops whose digest has changed. The
rows of functions that are not named stay as they are.
"""

import argparse
import json
import re
from pathlib import Path

import numba
import numpy as np

import opskit
from tests.support import accuracy
from tests.support.digests import digest

ROOT = Path(__file__).parent.parent
RESULTS, PAGE = ROOT / "build" / "accuracy", ROOT / "docs" / "accuracy.md"
CHUNK, FIRST_NAN = 2**15, 0x7F800001
ROUNDS, REGION_SIZE = 10, 50_000
TABLE = re.compile(r"(\| Worst input \|.*\n.*\n)((?:\|.*\n)*)")

# A symmetry saves computing the true values of negative inputs. opskit is still given both signs.
ODD = {"sin", "tan", "arcsin", "arctan", "sinh", "tanh", "arcsinh", "arctanh", "cbrt", "erf"}
EVEN = {"cos", "cosh"}


@numba.njit(error_model="numpy")
def largest_error(actual, true, sign, errors):
    """`accuracy.ulp_errors` for float32, in one pass. Returns the largest."""
    edge, largest = 2.0**128, 0
    for i in range(actual.size):
        a, t = np.float64(actual[i]), sign * true[i]
        both_nan = (a != a) & (t != t)
        wrong = (
            (a != a) | (t != t) | (np.float64(a).view(np.int64) ^ np.float64(t).view(np.int64) < 0)
        )
        exponent = min(max((np.float64(t).view(np.int64) >> 52 & 2047) - 1023, -126), 127)
        per_ulp = np.int64(1023 + 23 - exponent << 52).view(np.float64)
        error = abs(min(abs(a), edge) - min(abs(t), edge)) * per_ulp
        errors[i] = error = 0.0 if both_nan else np.inf if wrong else error
        largest = max(largest, np.float64(error).view(np.int64))  # a float's max would not be SIMD
    return np.int64(largest).view(np.float64)


def _fill_true(function, x, true):
    """A monotone function is constant between equal ends, where NumPy is often slow."""
    first, last = function(x[[0, -1]].astype("d"))
    if first == last or (np.isnan(first) and np.isnan(last)):
        true[:] = first
    else:
        true[:] = x
        function(true, out=true)


def sweep_float32(name):
    """The worst error and input over every float32 but the NaNs."""
    ours, theirs = accuracy.ours(name), accuracy.theirs(name)
    offsets, patterns = np.arange(CHUNK, dtype="I"), np.empty(CHUNK, "I")
    x, actual, true, errors = patterns.view("f"), np.empty(CHUNK, "f"), *np.empty((2, CHUNK))
    worst = 0.0, [np.float32(0)]
    for start in (*range(0, FIRST_NAN - CHUNK, CHUNK), FIRST_NAN - CHUNK):
        for negative in (False, True):
            np.add(offsets, start | negative << 31, out=patterns)
            if not (negative and name in ODD | EVEN):
                _fill_true(theirs, x, true)
            sign = -1.0 if negative and name in ODD else 1.0
            largest = largest_error(ours(x, out=actual), true, sign, errors)
            if largest > worst[0]:
                worst = largest, [x[errors.argmax()]]
    return worst


def measure(loop):
    if loop.codes == "f->f":
        with np.errstate(all="ignore"):
            (error, operands), inputs = sweep_float32(loop.name), "all"
    elif loop.codes == "e->e":
        (error, operands), inputs = accuracy.worst_case(loop, [accuracy.every_half()]), "all"
    else:
        size = REGION_SIZE // (25 if accuracy.is_slow_to_check(loop) else len(loop.inputs) ** 2)
        size //= 4 if loop.inputs[0].kind == "c" else 1
        cases, count = [], 0
        for seed in range(1, ROUNDS + 1):
            sample = accuracy.hard_inputs(loop, size, seed)
            cases.append(accuracy.worst_case(loop, sample))
            count += sample[0].size
        (error, operands), inputs = (
            max(cases, key=lambda case: case[0]),
            f"{count / 1e6:.1f} million",
        )
    return {"error": error, "at": ", ".join(map(str, operands)), "inputs": inputs}


def result_of(loop):
    path = RESULTS / f"{loop}-{digest(loop)}.json"
    if not path.exists():
        path.write_text(json.dumps(measure(loop)))
    result = json.loads(path.read_text())
    print(loop, result, flush=True)
    return result


def row_start(loop):
    return f"| `{loop.name}` | {loop.inputs[0]} | {loop.kernel.ulp} |"


def table_row(loop, result):
    error = np.ceil(result["error"] * 1000) / 1000
    return f"{row_start(loop)} {error:.3f} | `{result['at']}` | {result['inputs']} |\n"


def published_rows():
    """The page's row for each loop that has one with the current bound."""
    rows = TABLE.search(PAGE.read_text("utf-8"))[2].splitlines(keepends=True)
    return {loop: row for loop in accuracy.LOOPS for row in rows if row.startswith(row_start(loop))}


def publish(results):
    rows = published_rows() | {loop: table_row(loop, result) for loop, result in results.items()}
    table = "".join(rows.get(loop, "") for loop in accuracy.LOOPS)
    PAGE.write_text(TABLE.sub(lambda found: found[1] + table, PAGE.read_text("utf-8")), "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="measure only these functions")
    names = parser.parse_args().names
    if unknown := set(names) - set(accuracy.NAMES):
        parser.error(f"not a transcendental function: {', '.join(sorted(unknown))}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    loops = [loop for loop in accuracy.LOOPS if loop.name in names or not names]
    with opskit.options(engine="serial"):
        results = {loop: result_of(loop) for loop in loops}
    publish(results)
    if beyond := [
        str(loop) for loop, result in results.items() if result["error"] > loop.kernel.ulp
    ]:
        raise SystemExit(f"beyond their bounds: {', '.join(beyond)}")


if __name__ == "__main__":
    main()
