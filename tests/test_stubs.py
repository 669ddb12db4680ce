"""The hints that editors read say what the package holds."""

import ast
from pathlib import Path

import numpy as np
import pytest

import opskit
from opskit.frontend.operators import Operator


def test_every_public_name_has_a_hint_of_the_right_arity():
    tree = ast.parse(Path(opskit.__file__).with_suffix(".pyi").read_text())
    hints = {n.target.id: n.annotation.id for n in tree.body if isinstance(n, ast.AnnAssign)}
    aliases = {n.targets[0].id: n.value.id for n in tree.body if isinstance(n, ast.Assign)}
    imported = {a.asname for n in tree.body if isinstance(n, ast.ImportFrom) for a in n.names}
    del hints["__version__"]
    assert set(opskit.__all__) <= hints.keys() | aliases.keys() | imported | set(np.__all__)
    assert not [
        x
        for x in set(opskit.__all__) - {*hints, *aliases}
        if isinstance(getattr(opskit, x), Operator)
    ]
    for name, hint in hints.items():
        operator = getattr(opskit, name)
        assert hint == ("Unary", "Binary")[operator.nin - 1] + "Pair" * (operator.nout - 1)
    for alias, name in aliases.items():
        assert getattr(opskit, alias) is getattr(opskit, name)


def test_a_name_that_opskit_lacks_is_numpys():
    own = {*opskit.__all__, "all", "any", "max", "min", "sum"}
    for name in set(np.__all__) - {"__version__", "__array_namespace_info__"}:
        assert (getattr(opskit, name) is getattr(np, name)) == (name not in own), name
    with pytest.raises(AttributeError, match="float64"):
        opskit.float_  # noqa: B018


def test_random_does_not_pass_numpys_names_on():
    with pytest.raises(AttributeError, match=r"use numpy\.random\.randn"):
        opskit.random.randn(3)
