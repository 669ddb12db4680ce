"""Runs NumPy's own ufunc tests against opskit: `python -m tests.numpy_suite [NAME ...]`.

The test modules get a copy of `numpy` in which the named ufuncs (all, by default) are
opskit's. Only tests that call one of them are counted. `--statistics` does the same for the
statistics, and for the helpers that a fused function composes, and `--quantiles` for the quantiles,
`bincount` and `histogram`. `--fused` fuses each test function, and records every array.
"""

import argparse
import os
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest

import opskit
from opskit.compositions import contractions
from opskit.compositions.registry import BY_NAME
from tests.support.interpreter import interpreting

FOLDER = Path(np.__file__).parent / "_core" / "tests"
FILES = [FOLDER / "test_umath.py", FOLDER / "test_ufunc.py"]
LIB = FOLDER.parents[1] / "lib" / "tests"
CLASSES_OF_STATISTICS = {
    LIB / "test_nanfunctions.py": """
        TestNanFunctions_MinMax TestNanFunctions_ArgminArgmax TestNanFunctions_NumberTypes
        TestNanFunctions_SumProd TestNanFunctions_CumSumProd TestNanFunctions_MeanVarStd""",
    LIB / "test_function_base.py": """
        TestAny TestAll TestAverage TestAmax TestAmin TestPtp TestCumsum TestProd TestCumprod
        TestSelect TestDiff TestGradient TestMeshgrid""",
    LIB / "test_type_check.py": "TestNanToNum",
    FOLDER / "test_numeric.py": """
        TestNonarrayArgs TestNonzero TestArrayComparisons TestAllclose TestIsclose TestStdVar
        TestStdVarComplex TestRoll TestKeepdims""",
    FOLDER
    / "test_multiarray.py": "TestArgmaxArgminCommon TestArgmax TestArgmin TestMinMax TestStats",
    FOLDER / "test_shape_base.py": "TestConcatenate",
    FOLDER / "test_function_base.py": "TestLinspace",
}
CLASSES_OF_QUANTILES = {
    LIB / "test_function_base.py": "TestMedian TestPercentile TestQuantile TestBincount",
    LIB / "test_nanfunctions.py": """
        TestNanFunctions_Median TestNanFunctions_Percentile TestNanFunctions_Quantile""",
    LIB / "test_histograms.py": "TestHistogram TestHistogramOptimBinNums",
}
FILES_FOR_FUSING = [
    *(FOLDER / f"test_{x}.py" for x in ("numeric", "indexing", "shape_base", "function_base")),
    *(LIB / f"test_{x}.py" for x in ("arraypad", "shape_base", "nanfunctions")),
    *(f"{FOLDER / 'test_multiarray.py'}::Test{x}" for x in ("Dot", "MatmulOperator", "Repeat")),
    FOLDER / "test_einsum.py",
]
QUANTILES = "median quantile percentile nanmedian nanquantile nanpercentile bincount histogram"
METHODS = ("reduce", "accumulate", "reduceat", "outer", "at")
# These ask whether an object is NumPy's very own ufunc, which no replacement can be.
ABOUT_IDENTITY = {"test_wrap", "test_pickle", "test_pickle_withstring", "test_doc"}
ABOUT_IDENTITY |= {"test_ufunc_docstring", "test_ufunc_arg"}
TOO_LARGE = {"test_huge_list_error"}  # which takes 16 GB


class Counted:
    """An operator that notes its use, and equals the ufunc that it replaces."""

    __class__ = np.ufunc

    def __init__(self, ufunc, tally):
        self._ufunc, self._tally = ufunc, tally

    def __call__(self, /, *args, **kwargs):
        self._tally.called = True
        return getattr(opskit, self._ufunc.__name__)(*args, **kwargs)

    def __getattr__(self, name):
        self._tally.called |= name in METHODS
        return getattr(getattr(opskit, self._ufunc.__name__), name)

    def __eq__(self, other):
        return other is self or other is self._ufunc

    def __hash__(self):
        return hash(self._ufunc)


class CountedFunction(Counted):
    """The same for a composition. One that `opskit` does not export is called under `fuse`."""

    __class__ = type(np.sum)

    def __call__(self, /, *args, **kwargs):
        self._tally.called = True
        ours = getattr(opskit, self.__name__, self._ufunc)
        return (opskit.fuse(ours) if ours is self._ufunc else ours)(*args, **kwargs)

    def __getattr__(self, name):
        return getattr(self._ufunc, name)


class Tally:
    """The pytest plugin that swaps the operators in and keeps the score."""

    def __init__(self, ufuncs, counted=Counted):
        self.called, self.passed, self.failed = False, 0, []
        self._swaps = {id(ufunc): counted(ufunc, self) for ufunc in ufuncs}
        for module in (np, np._core.umath):
            copy = self._swaps[id(module)] = ModuleType(module.__name__)
            vars(copy).update(self._swapped(vars(module)))

    def _swapped(self, value):
        if type(value) is dict:
            return dict(map(self._swapped, value.items()))
        if type(value) in (list, tuple):
            return type(value)(self._swaps.get(id(each), each) for each in value)
        return self._swaps.get(id(value), value)

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.originalname not in ABOUT_IDENTITY | TOO_LARGE]
        for module in {item.module for item in items}:
            vars(module).update(self._swapped(vars(module)))
        for group in {item.cls for item in items} - {None}:
            for name, value in list(vars(group).items()):
                if type(value) in (list, dict):
                    setattr(group, name, self._swapped(value))
        for item in items:
            if hasattr(item, "callspec"):
                parameters = item.callspec.params
                parameters.update({name: self._swapped(each) for name, each in parameters.items()})

    def pytest_runtest_logstart(self):
        self.called = False

    def pytest_runtest_logreport(self, report):
        if self.called and report.failed:
            self.failed.append(report.nodeid)
        self.passed += self.called and report.passed and report.when == "call"


class Fusing:
    """A plugin that runs each test under `fuse`, with NumPy in place of the kernels."""

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        if pyfuncitem.originalname in TOO_LARGE:
            pytest.skip("it takes too much memory")
        pyfuncitem.obj = opskit.fuse(pyfuncitem.obj)
        pyfuncitem.obj.package = ""  # NumPy's own Python stays as it is
        any_size = patch.object(contractions, "SMALLEST_GAIN", 1)
        with interpreting(), opskit.options(engine="serial"), any_size:
            return (yield)


def run_numpys_tests(*options, plugins=(), files=FILES):
    settings = [
        "-q",
        "-c",
        os.devnull,
        f"--rootdir={FOLDER.parents[1]}",
        f"--confcutdir={FOLDER.parents[1]}",
    ]
    settings += ["-p", "no:cacheprovider", "-W", "error::RuntimeWarning", "--disable-warnings"]
    return pytest.main([*map(str, files), *settings, "--tb=line", *options], plugins=list(plugins))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="ufuncs to replace")
    parser.add_argument("--min", type=float, default=100, help="the pass rate needed, in percent")
    parser.add_argument("--accelerate", action="store_true", help="run them under accelerate()")
    parser.add_argument("--statistics", action="store_true", help="run those of the statistics")
    parser.add_argument(
        "--quantiles", action="store_true", help="those of quantiles and histograms"
    )
    parser.add_argument("--fused", action="store_true", help="run each test function fused")
    args = parser.parse_args()
    if args.fused:
        return run_numpys_tests(plugins=[Fusing()], files=FILES_FOR_FUSING)
    if args.accelerate:
        with opskit.accelerate():
            return run_numpys_tests()
    ufuncs = {getattr(np, name, None) for name in args.names or opskit.__all__}
    tally, files = Tally([ufunc for ufunc in ufuncs if isinstance(ufunc, np.ufunc)]), FILES
    if args.statistics or args.quantiles:
        names = args.names or (QUANTILES.split() if args.quantiles else BY_NAME)
        classes = CLASSES_OF_QUANTILES if args.quantiles else CLASSES_OF_STATISTICS
        tally = Tally([getattr(np, name) for name in names if hasattr(np, name)], CountedFunction)
        files = [f"{x}::{name}" for x, each in classes.items() for name in each.split()]
    with opskit.options(engine="parallel"):
        run_numpys_tests(plugins=[tally], files=files)
    counted = tally.passed + len(tally.failed)
    print(*tally.failed, f"{tally.passed} of {counted} tests that call opskit pass", sep="\n")
    return 0 if counted and 100 * tally.passed >= args.min * counted else 1


if __name__ == "__main__":
    sys.exit(main())
