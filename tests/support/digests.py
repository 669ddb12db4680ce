"""Digests of each transcendental loop's results, which are the same on every machine.

An operator's record pins them in its `digests`, or else tests/digests.json does.
`python -m tests.support.digests NAME...` prints them, for operators or loops such as `exp-d_d`.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

from opskit.kernels.record import catalogue
from tests.support.accuracy import LOOPS, ours

SIZE = 4500  # of each kind of input; together they fill more than two tiles


def _operand(dtype, low, high, seed):
    """From a hash and basic arithmetic, so that no library's version or processor enters."""
    part = np.finfo(dtype).dtype
    count = SIZE * dtype.itemsize // part.itemsize
    words = np.frombuffer(hashlib.shake_128(bytes([seed])).digest(24 * count), "<u8").reshape(3, -1)
    any_bits = words[0].astype(f"u{part.itemsize}").view(part)
    any_bits[np.isnan(any_bits)] = np.nan
    ordinary = low + (high - low) * ((words[1] >> 11) * 2.0**-53)
    special = np.array([0, -0.0, 1, -1, 2, -3, 0.5, np.inf, -np.inf, np.nan])[words[2, :1000] % 10]
    return np.concatenate([x.astype(part) for x in (any_bits, ordinary, special)]).view(dtype)


def digest(loop):
    """Under the current options. A NaN's sign and payload do not count."""
    described = enumerate(zip(loop.inputs, loop.kernel.domain, strict=True))
    with np.errstate(all="ignore"):
        result = ours(loop.name)(
            *(_operand(dtype, *span, seed) for seed, (dtype, span) in described)
        )
    parts = result.view(np.finfo(result.dtype).dtype)
    parts[np.isnan(parts)] = np.nan
    return hashlib.sha256(parts.astype(parts.dtype.newbyteorder("<"))).hexdigest()[:20]


def pinned():
    """By the name of each loop."""
    digests = json.loads((Path(__file__).parent.parent / "digests.json").read_text())
    for record in catalogue().values():
        digests |= record.digests
    return digests


if __name__ == "__main__":
    chosen = [loop for loop in LOOPS if {loop.name, str(loop)} & set(sys.argv[1:])]
    print(json.dumps({str(loop): digest(loop) for loop in chosen}, indent=1))
