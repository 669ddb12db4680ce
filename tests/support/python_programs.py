"""Random programs that move arrays through Python's containers, calls and generators."""

import random
from types import SimpleNamespace

import numpy as np

# It is never rewritten, and fails on anything but real values.
_LIBRARY = """
def lib(*args, **named):
    return sum(map(weigh, (*args, *named.values())))

def weigh(x):
    if isinstance(x, dict | list | tuple):
        return lib(*(x.values() if isinstance(x, dict) else x))
    assert type(x).__module__ in ("numpy", "builtins"), type(x)
    return int(np.sum(x)) % 1009

def bump(x):
    x += 1
    return x

def each(items):
    for x in items:
        yield x + weigh(x) % 2

def call(function, *args):
    return function(*args)
"""
_START = """
def helper(x, *rest, k=1, **named):
    return x * k + sum(rest) + sum(named.values())

def program(a, b):
    L, D, T, box = [a + 1, b * 2], {"p": a - b, "q": b}, (a * 3, [b + 2]), SimpleNamespace(v=a)
    c = a + b
"""
# {x}, {y} and {z} are variables that hold arrays, and {k} is a small number.
LINES = """
{x} = {y} + {z} * {k}
{x} = {y} - {y}.max()
{x} += {y}
{x}[1:] = {y}[:-1] + {k}
{x}[{y} % 2 == 0] = {k}
{x} = {y} + lib(*L)
{x} = {y} + lib({z} - {z}.min(), k={y} + 1, **D)
{x} = {y} + lib(*T, *[{z} * 2], **{{"r": {y} * 2}})
{x} = {y} + lib([{z} + 1, ({y} - 1, L)], D)
{x} = helper(*L[:2], k={k})
{x} = helper({y} + 1, {z} * 2, **D)
{x} = bump({y} * 2)
bump({x})
{x} = call(lambda v: v + {y}, {z} + 1)
L = [{y} + {k}, {z}]
L.append({y} * {z} % 7)
L[{k} % 2] = {y} - {k}
L = L[::-1] + [{y} + 1]
L = [*L[:2], *T[1]]
L = [v + {y} for v in L[:3]]
L = list(each(v * 2 for v in L[:2]))
L = sorted(L, key=weigh)
L.insert(0, {y} + 1)
D = {{**D, "p": {y} * 2}}
D["q"] = {y} + {k}
D = dict(D, p={y} + 1)
D = {{name: v - {y} for name, v in D.items()}}
T = ({y} + 1, [{z} - 1])
T[1][0] = {y} * 2
T = T[:1] + (L[:1],)
{x}, {y} = (v + 1 for v in ({y}, {z}))
{x}, *L = {y} + 1, {z} * 2, {y}
{x}, ({y}, *_) = T
{x} = sum(v * {k} for v in L)
{x} = sum(bump({y}) for k in range(20) if k > 17)
{x} = {y} + len([k for k in (k for k in range(18) if {z}[k] % 2) if bump({z})[0]])
{x} = np.transpose([{y}, {z}])[:, 0] + 1
{x} = np.array(L).sum(0)
{x} = np.stack([{y} + 1, {z}])[{k} % 2]
{x} = max(({y} + 1, {z} * 2), key=weigh)
{x} = D.get("p") + D.get("r", {y} + 1) + D["q"] + T[0]
{x} = next(iter(L)) + box.v
box.v = {y} + {k}
box.v += {y}
for v in L[:2]: v += {y}
for v, w in zip(L, ({y} + 1, {z})): {x} = {x} + v * w % 5
for k, (name, v) in enumerate(D.items()): {x} = v + k
{x} = {y} + 1 if ({z} * 2).sum() % 3 else {z} - 1
{x} = {y} + len(f"{{({z} + 1)[0]}}{{({y} * 2).min()}}")
"""


def python_program(seed, size=24):
    """A function, and another that makes its arguments."""
    chance, lines = random.Random(seed), LINES.strip().splitlines()
    body = [
        chance.choice(lines).format(
            **{x: chance.choice("abc") for x in "xyz"}, k=chance.randint(0, 3)
        )
        for _ in range(chance.randint(2, 9))
    ]
    kept = [name for name in ("a", "b", "c", "L", "D", "T", "box.v") if chance.random() < 0.5]
    source = _START + "".join(f"    {x}\n" for x in [*body, f"return [{', '.join(kept)}]"])
    namespace = {"np": np, "SimpleNamespace": SimpleNamespace}
    exec(compile(_LIBRARY, "site-packages/library.py", "exec"), namespace)
    exec(source, namespace)
    namespace["program"].source = source
    return namespace["program"], lambda: [np.arange(size) % 7, np.arange(size)[::-1] % 5]
