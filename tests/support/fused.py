"""Compares a fused function with the plain one."""

import textwrap
import warnings

import numpy as np

import opskit
from tests.support.oracle import assert_same_bits


def defined(parameters, source, names=()):
    """A function with `names` as its globals. `; ` in the source stands for a new line."""
    namespace, body = dict(names), textwrap.indent(source.replace("; ", "\n"), "    ")
    exec(f"def function({parameters}):\n{body}", namespace)
    return namespace["function"]


def _observe(function, args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "The 'generic' unit")  # which no kernel repeats
        try:
            result, error = function(*args), None
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
            Warning,
        ) as raised:
            result, error = None, (type(raised), str(raised))
    return result, error, [(w.category, str(w.message)) for w in caught]


def _flat(x):
    if isinstance(x, dict):
        x = list(x.values())
    return [leaf for item in x for leaf in _flat(item)] if isinstance(x, list | tuple) else [x]


def _sharing(values):
    arrays = [x for x in values if isinstance(x, np.ndarray)]
    return [[(a is b, np.shares_memory(a, b)) for a in arrays] for b in arrays]


def assert_fuses(function, make_arguments, plain=None, **fusing):
    """The same results, warnings, exception, writes into arguments, and sharing of memory."""
    our_args, their_args = make_arguments(), make_arguments()
    ours, *our_reports = _observe(opskit.fuse(function, **fusing), our_args)
    theirs, *their_reports = _observe(plain or function, their_args)
    assert our_reports == their_reports, (our_reports, their_reports)
    assert type(ours) is type(theirs)
    ours, theirs = _flat([ours, our_args]), _flat([theirs, their_args])
    for our, their in zip(ours, theirs, strict=True):
        if isinstance(their, np.ndarray | np.generic):
            assert_same_bits(our, their)
        else:
            assert type(our) is type(their) and our == their
    assert _sharing(ours) == _sharing(theirs)
