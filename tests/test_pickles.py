"""Pickles of format 1, as release 0.2.0 wrote them, still load."""

import pickle
import pickletools
import sys

import numpy as np
import pytest

import opskit

FUSED = (
    b"\x80\x04\x953\x00\x00\x00\x00\x00\x00\x00\x8c\x16opskit.fusion.function\x8c\x05Fused\x93"
    b"\x8c\x05numpy\x8c\x05hypot\x93\x88\x86R."
)
FUSED_IN_MAIN = (
    b"\x80\x04\x95N\x00\x00\x00\x00\x00\x00\x00\x8c\x16opskit.fusion.function\x8c\x08_of_main\x93"
    b"\x8c\x07in_main\x8c\x08__main__\x8c\x11in_main._by_value\x93\x89\x87R."
)
OPERATOR = (
    b"\x80\x04\x95b\x00\x00\x00\x00\x00\x00\x00\x8c\x14opskit.jit.decorator\x8c\x07restore\x93("
    b"\x8c\x08__main__\x8c\x05plain\x93\x8c\x05dd->d\x85K\x00"
    b"\x8c f66c131f0c6a480db6332652f75524e1tR."
)
GENERATOR = (
    b"\x80\x04\x95\x99\x00\x00\x00\x00\x00\x00\x00\x8c\ropskit.random\x8c\tGenerator\x93)\x81}("
    b"\x8c\x07versionK\x01\x8c\x03key](JXn2|\x8a\x05\x01\xf7\xd0\xea\x00e\x8c\x08positionK\x01"
    b"\x8c\rseed_sequence}(\x8c\x07entropyK\x07\x8c\tspawn_key]\x8c\tpool_sizeK\x04"
    b"\x8c\x12n_children_spawnedK\x00uub."
)


def doubled(x):
    return x * 2


def plain(x, y):
    return x + y


def test_a_fused_function():
    fused = pickle.loads(FUSED)
    assert (fused.__wrapped__, fused.strict, fused(3, 4)) == (np.hypot, True, 5)


def test_a_fused_function_of_a_script(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "in_main", opskit.fuse(doubled), raising=False)
    assert pickle.loads(FUSED_IN_MAIN) is sys.modules["__main__"].in_main


def test_a_users_operator(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "plain", plain, raising=False)
    operator = pickle.loads(OPERATOR)
    assert (operator.types, operator.identity, operator.reduce([1.0, 2.0])) == (["dd->d"], 0, 3)


def test_a_generator_goes_on_with_its_stream():
    assert pickle.loads(GENERATOR).integers(0, 1000, 3).tolist() == [976, 954, 847]


@pytest.mark.parametrize(
    ("stored", "function"),
    [
        (b"\x8c\x06opskit\x8c\tremainder", opskit.remainder),
        (b"\x8c\x06opskit\x8c\x06nanstd", opskit.nanstd),
        (b"\x8c\x06opskit\x8c\x06cumsum", opskit.cumsum),
        (b"\x8c\x06opskit\x8c\x05where", opskit.where),
        (b"\x8c\x0eopskit.special\x8c\x07softmax", opskit.special.softmax),
    ],
)
def test_opskits_own_functions(stored, function):
    assert pickle.loads(b"\x80\x04" + stored + b"\x93.") is function


def test_a_new_pickle_of_a_fused_function_names_no_inner_module():
    stored = pickle.dumps(opskit.fuse(doubled))
    words = [word for _, word, _ in pickletools.genops(stored) if "opskit" in str(word)]
    assert words == ["opskit"]
    assert pickle.loads(stored)(3) == 6
