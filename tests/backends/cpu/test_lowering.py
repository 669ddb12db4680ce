"""The CPU's lowering gives a function the meaning that Numba's own passes give it."""

import ctypes
from itertools import product
from textwrap import dedent, indent

import numba
import numpy as np
import pytest

from opskit.backends.cpu import compilation
from opskit.runtime import disk_cache

NUMBERS = (-(2**62) - 1, -7, -1, 0, 1, 3, 200, 2**53 + 1)
BODIES = {
    "small integers widen": "return np.int8(x) * np.uint8(y) + (np.int32(x) << 40) + ~np.uint8(y)",
    "signed and unsigned meet": "return (np.uint64(x) < y) + np.int64(np.uint64(x) >> np.uint8(3))",
    "division rounds down": "q, r = divmod(x, y); return q ^ r ^ (x // y + x % y)",
    "constants are folded": "return (x & 2**64 - 2**63 - 1) + np.int64((y & 255) * 2.0**-2)",
    "float32 stays or widens": "z = np.float32(x); return (z + z == x + x) + 2 * (z + 1 == z)",
    "and and or give an operand": "return (x and y) + (x or y or 5) + (not x)",
    "chained comparisons": "return -1 <= x < y != 3",
    "extremes": "return min(x, y, 2) - max(x, y) + abs(y) + int(np.int32(x))",
    "branches unify": "z = x if y > 0 else 0.5; return np.int64(z)",
    "tuples": "t = (x, y, 5); a, (b, c) = t[2], t[:2]; return a + b - c + t[y & 1] + max(*t)",
    "complex parts": "z = complex(x & 7, 2.0) * 1j; return np.int64(z.real + 10 * z.imag)",
    "a loop widens a variable": """
        total = np.int8(x)
        for i in range(y & 3):
            for j in range(2):
                total = total * 100 + 0.5
        return np.int64(total * 2)
        """,
    "ranges": """
        total = i = 0
        for i in range(x % 9, y % 9, 2 if x & 1 else -2):
            total = total * 10 + i
            i += 5
        return total + 1000 * i
        """,
    "jumps": """
        turns = 0
        while True:
            turns += 1
            if turns == y:
                return -turns
            if turns & 1:
                continue
            if turns > x % 9:
                break
        return turns
        """,
    "a loop over a tuple": """
        total = 0
        for k, item in enumerate((x, y, x ^ y)):
            if item == 0:
                continue
            if item == 3:
                break
            total += k + (item & 15)
        return total
        """,
}


def source_of(body):
    return "import numpy as np\ndef work(x, y):\n" + indent(dedent(body), "    ")


@pytest.mark.parametrize("name", BODIES)
def test_it_agrees_with_numba(name):
    source, namespace = source_of(BODIES[name]), {}
    exec(source, namespace)
    theirs = numba.cfunc("int64(int64, int64)", error_model="numpy")(namespace["work"]).ctypes
    ours = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(compilation.function(source))
    pairs = list(product(NUMBERS, repeat=2))
    np.testing.assert_array_equal([ours(*x) for x in pairs], [theirs(*x) for x in pairs])


@pytest.mark.parametrize(
    ("body", "culprit"),
    [("return [x][0]", r"\[x\]"), ("assert x", "assert x"), ("if x:\n    z = 1\nreturn z", "z")],
)
def test_what_it_lacks_is_refused_by_name(body, culprit):
    with pytest.raises(NotImplementedError, match=f"a kernel cannot use `{culprit}`"):
        compilation.lowered(source_of(body), "function")


def test_a_change_to_it_changes_every_key(monkeypatch):
    before, module = compilation._key("pass", "cpu"), "opskit.backends.cpu.lowering.flow"
    monkeypatch.setitem(disk_cache.SOURCES, module, "# edited")
    monkeypatch.setattr(disk_cache, "_module_digest", disk_cache._module_digest.__wrapped__)
    assert compilation._key("pass", "cpu") != before
