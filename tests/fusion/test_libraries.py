"""Hundreds of NumPy's, SciPy's and pandas' functions, fused against the plain call."""

import hashlib
import importlib
import inspect
import warnings

import numpy as np
import pandas as pd
import pytest

from opskit.trace.rules.operators import operator_for
from tests.support.fused import assert_fuses
from tests.support.processes import finish, run, start

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("always")]
MODULES = ["numpy", "numpy.linalg", "numpy.fft", "numpy.ma"]
MODULES += ["scipy.linalg", "scipy.ndimage", "scipy.signal", "scipy.special", "scipy.fft"]
# These touch files or global state, print, give uninitialised memory, or take arrays for sizes.
AVOIDED = """
    save load from info show test set print err empty memmap ndarray recarray chararray masked_all
    getbufsize nditer nested_iters broadcast flatiter busdaycalendar pro_ obl_ mathieu ellip_harm
    register workers iterate_structure max_len_seq invhilbert choose_conv_method ids
"""


def arguments():
    rng = np.random.default_rng(0)
    # Quarters, so that the order of a sum changes no bit.
    return rng.integers(1, 16, (4, 4)) / 4, rng.integers(1, 4, (4, 4)) / 2


def comparable(x):
    if isinstance(x, tuple | list):
        return [comparable(item) for item in x]
    if type(x) is np.ndarray and x.dtype.kind in "biufc":
        return x
    with np.printoptions(floatmode="unique"):
        text = x.to_string() if isinstance(x, pd.Series | pd.DataFrame) else repr(x)
    return type(x).__name__, "0x" in text or text


def caller(function, count, wrap=lambda x: x):
    """Passes a pending value and a view of an array with a pending write, and reads both later."""

    def call(a, b):
        before, t = b + 1, a * 2
        b += 1
        try:
            result = function(wrap(t), *[b[0]] * (count - 1))
        except Exception as error:
            result = type(error), str(error)
        return comparable(result), before, t + b

    return call


def check(functions, wrap=lambda x: x):
    """Returns how many calls gave a result, and no error."""
    succeeded = 0
    for function in functions:
        for count in (1, 2):
            call = caller(function, count, wrap)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = call(*arguments())[0]
            if not (isinstance(result, list) and str(result[:1]).startswith("[('type'")):
                succeeded += 1
            try:
                assert_fuses(call, arguments)
            except AssertionError as error:
                raise AssertionError(f"{function} of {count} arrays") from error
    return succeeded


def public(holder):
    for name in dir(holder):
        if name[0] != "_" and not any(word in name for word in AVOIDED.split()):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = getattr(holder, name)
            own = isinstance(found, np.ufunc) and operator_for(found)
            if callable(found) and not inspect.isclass(found) and not (own and own._own_bits):
                yield found


@pytest.mark.parametrize("module", MODULES)
def test_functions(module):
    assert check(public(importlib.import_module(module))) >= 10


def test_methods_of_arrays():
    names = [
        x.__name__ for x in public(np.ndarray) if x.__name__ not in ("tofile", "dump", "resize")
    ]
    sources = (f"lambda x, *more: x.{name}(*more) if more else x.{name}()" for name in names)
    assert check(map(eval, sources)) >= 30


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [(pd.Series, lambda x: pd.Series(x[0]) * 2), (pd.DataFrame, lambda x: pd.DataFrame(x) + 1)],
)
def test_methods_of_pandas(kind, wrap):
    avoided = ("to_", "plot", "hist", "boxplot", "sample")
    methods = [x for x in public(kind) if not x.__name__.startswith(avoided)]
    assert check(methods, wrap) >= 100


GLOBAL = np.arange(48.0).reshape(4, 12)
TABLE = pd.DataFrame({"a": np.arange(12.0)})


def shuffled(a, b):
    table = a[:, None] * b
    np.random.default_rng(0).shuffle(table)
    np.random.default_rng(0).shuffle(b)
    return table


def split(a, b):
    ends = b[:3].astype(int).cumsum()
    ends += 1
    return np.split(a, ends)


def queried(a, b):
    limit = a * 2  # noqa: F841
    return TABLE.query("a > @limit").to_numpy()


def handled(a, b):
    options = 0
    try:
        with np.errstate(all="raise"):
            return a / options
    except FloatingPointError:
        return b + 1


def out_of_memory(a, b):
    a += 1
    try:
        return np.broadcast_to(a[:1], 2**50) * 2
    except MemoryError:
        return None


def within_catch_warnings(a, b):
    with warnings.catch_warnings(action="ignore"):
        quiet = a / 0
    return quiet + np.sqrt(a)


def counting_warnings(a, b):
    with warnings.catch_warnings(record=True) as caught:
        return a / 0, len(caught)


@pytest.mark.parametrize(
    "function",
    [
        *(shuffled, split, queried, handled, out_of_memory, within_catch_warnings),
        counting_warnings,
        lambda a, b: GLOBAL.mean(axis=0, out=a),
        lambda a, b: GLOBAL[0].cumsum(out=a),
        lambda a, b: bytes((a * 2).astype("i4")),
        lambda a, b: hashlib.md5(a + 1).hexdigest(),
        lambda a, b: TABLE.a.groupby(b * 2).sum().to_numpy(),
        lambda a, b: np.polyval(a + 1, b),
        lambda a, b: np.random.default_rng(0).random(out=a * 2),
    ],
)
def test_code_that_needs_the_very_array(function):
    assert_fuses(function, lambda: (np.arange(12) - 3.0, np.arange(12) % 4 + 1.0))


def test_a_write_is_kept_when_a_later_step_has_no_memory():
    code = """
    import numpy as np, opskit
    @opskit.fuse
    def function(x):
        x += 1
        return np.broadcast_to(x[:1], 2**50) * 2
    for engine in ("auto", "serial"):
        x = np.zeros(2**16)
        try:
            with opskit.options(engine=engine):
                function(x)
        except MemoryError:
            print(x.sum() == x.size)
    """
    assert run(code).split() == ["True", "True"]


def test_a_function_of_the_main_module_goes_to_other_processes(tmp_path):
    pytest.importorskip("cloudpickle")
    script = tmp_path / "script.py"
    script.write_text(
        "import pickle, subprocess, sys, cloudpickle, opskit\n"
        "@opskit.fuse\n"
        "def double(x, *, by=2):\n"
        "    return x * by\n"
        "print(pickle.loads(pickle.dumps(double)) is double, flush=True)\n"
        "worker = 'import pickle, sys; print(pickle.load(sys.stdin.buffer)(21))'\n"
        "subprocess.run([sys.executable, '-c', worker], input=cloudpickle.dumps(double))\n"
    )
    assert finish(start(script)).split() == ["True", "42"]
