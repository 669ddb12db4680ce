"""The hints that editors read say what the package holds."""

import ast
from pathlib import Path

import opskit


def test_every_public_name_has_a_hint_of_the_right_arity():
    tree = ast.parse(Path(opskit.__file__).with_suffix(".pyi").read_text())
    hints = {n.target.id: n.annotation.id for n in tree.body if isinstance(n, ast.AnnAssign)}
    aliases = {n.targets[0].id: n.value.id for n in tree.body if isinstance(n, ast.Assign)}
    imported = {a.asname for n in tree.body if isinstance(n, ast.ImportFrom) for a in n.names}
    del hints["__version__"]
    assert set(opskit.__all__) <= hints.keys() | aliases.keys() | imported
    for name, hint in hints.items():
        operator = getattr(opskit, name)
        assert hint == ("Unary", "Binary")[operator.nin - 1] + "Pair" * (operator.nout - 1)
    for alias, name in aliases.items():
        assert getattr(opskit, alias) is getattr(opskit, name)
