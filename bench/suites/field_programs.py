"""Whole programs that were written without regard to what fuses."""

from functools import partial

from bench.applications import APPLICATIONS
from bench.field_programs import FIELD_PROGRAMS, FUSED_WITHIN
from bench.rows import Row, Suite
from bench.suites.fusion import plain_contest


def contest(function, arguments, _):
    inputs = arguments()
    made = plain_contest(function, *inputs, tolerance=2e-3)  # some are in float32, and iterate
    if function in FUSED_WITHIN:
        made.calls["opskit"] = partial(FUSED_WITHIN[function], *inputs)
    return made


SUITE = Suite(
    "Programs of many fields",
    [
        Row(name, 1, partial(contest, *program), 0.9)
        for name, program in (FIELD_PROGRAMS | APPLICATIONS).items()
    ],
    mean_over_numpy=2.6,
    about="Each is written as its field writes it, and runs unchanged with `fuse` on its outermost "
    "function. Under `solve_ivp`, that is the right-hand side.",
)
