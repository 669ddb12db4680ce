"""NumPy's statistics of a table, along each axis and along both."""

from functools import cache, partial

import numpy as np

import opskit
from bench.rows import Contest, Row, Suite, peer, uniform

COLUMNS = 4096
AXES = {"axis 0": 0, "axis 1": 1, "both axes": None}
_TORCH = {"max": "amax", "nansum": "nansum", "nanmean": "nanmean"}
_TORCH |= {name: name for name in ("sum", "mean", "std", "argmax", "cumsum", "count_nonzero")}
_TORCH |= {name: name for name in ("softmax", "log_softmax", "logsumexp")}
# Bottleneck and numbagg have only the forms that skip NaNs. Without NaNs they serve as well.
_SKIPPING = ("nansum", "nanmean", "nanstd", "nanmax", "nanargmax")


@cache
def table(dtype, size, has_nans):
    a = uniform(dtype, (size // COLUMNS, COLUMNS), 1, 2)
    if has_nans:
        a[uniform("f", a.shape, 0, 1, seed=1) < 0.1] = np.nan
    return a


def _peers(name, a, axis):
    calls, skipping = {}, "nan" + name.removeprefix("nan")
    if name in _TORCH and (torch := peer("torch")):
        tensor, function = torch.from_numpy(a), getattr(torch, _TORCH[name])
        tensor, dim = (tensor.view(-1), 0) if axis is None else (tensor, axis)
        calls["torch"] = partial(
            function, tensor, dim, **({"correction": 0} if name == "std" else {})
        )
    for library in ("bottleneck", "numbagg") * (skipping in _SKIPPING):
        if module := peer(library):
            keywords = {"ddof": 0} if skipping == "nanstd" else {}
            calls[library] = partial(getattr(module, skipping), a, axis=axis, **keywords)
            calls[library]()  # which compiles numbagg's
    return calls


def statistic(name, dtype, axis, size):
    a = table(dtype, size, name.startswith("nan"))
    ours, theirs = (opskit, np) if hasattr(np, name) else (opskit.special, peer("scipy.special"))
    calls = {"opskit": getattr(ours, name), "numpy": getattr(theirs, name)}
    calls = {label: partial(function, a, axis) for label, function in calls.items()}
    return Contest(calls | _peers(name, a, axis), a.nbytes, 1e-4 if dtype == "float32" else 1e-10)


def rows(*names):
    return [
        Row(f"{name} {dtype}, {label}", 2**23, partial(statistic, name, dtype, axis), None, 0.85)
        for name in names
        for dtype in ("float32", "float64")
        for label, axis in AXES.items()
    ]


ABOUT = "A table of 2048 x 4096."
# The three targets make 2.5 over all rows. A plain sum is bound by memory, for the peers too.
SUITES = [
    Suite(
        "Statistics",
        rows("sum", "mean", "std", "max", "argmax", "count_nonzero"),
        mean_over_best=2,
        about=f"{ABOUT} Bottleneck and numbagg run their forms that skip NaNs.",
    ),
    Suite(
        "Statistics that skip NaNs",
        rows(*_SKIPPING),
        mean_over_best=3,
        about=f"{ABOUT} A tenth of it is NaN.",
    ),
    Suite(
        "Running sums and softmax",
        rows("cumsum", "softmax", "logsumexp"),
        mean_over_best=3,
        about=f"{ABOUT} SciPy stands in NumPy's place for softmax and logsumexp.",
    ),
]
