"""Random programs that slice, reduce, gather and update what they compute.

They work on integers, so that NumPy's order of a sum gives opskit's bits.
"""

import random

import numpy as np

from tests.support.programs import Program, runs
from tests.support.values import LAYOUTS

# {x}, {y} and {z} are arrays, {a} is an axis, {s} and {t} are subscripts, and {k} a small number.
ARITHMETIC = ["{x} + {y}", "{x} - {y} * {k}", "{x} * {k}", "{x} // {y}", "{x} % 5 - {y}"]
ARITHMETIC += ["np.where({x} > {y}, {z}, {k})", "divmod({x}, {y})[1]", "{x}.copy()"]
VIEWS = ["{x}[{s}]", "{x}[{s}, {t}]", "{x}[..., {s}]", "{x}[{s}] + {y}[{t}]", "{x}.T", "{x}[None]"]
VIEWS += ["{x}[2:] - {x}[:-2] + {x}[1:-1]", "{x}[:, 1:] * {x}[:, :-1]", "{x}[:, None]"] * 2
VIEWS += ["{x}.reshape(-1)", "{x}.ravel()", "{x}.reshape({y}.shape)", "{x}.reshape(2, -1)"]
VIEWS += ["np.broadcast_to({x}, {y}.shape)", "np.flip({x}, {a})", "np.moveaxis({x}, {a}, 0)"]
VIEWS += ["np.roll({x}, {k}, {a})", "np.diff({x}, axis={a})", "np.concatenate([{x}, {y}], {a})"]
VIEWS += ["np.roll({x}, {k}, {a}) + np.roll({y}, 1, 0) * {x}", "np.pad({x}, 1)[2:] * 2"]
VIEWS += ["np.roll({x}, (1, {k}), (0, -1))[{s}] - 1", "np.pad({x}, (1, 2), 'wrap')[{s}] + 1"]
VIEWS += ["np.concatenate([{x}[-1:], {x}, {x}[:1]])[{s}] * 2", "np.array([{x}, {y}])[:, {s}] + 1"]
VIEWS += ["np.stack([{x}, {y} * {k}, {x} - {z}], -1)", "{x}[..., None] * np.stack([{y}, {z}], -1)"]
VIEWS += ["{x}[..., 0::2] + {x}[..., 1::2]", "{x}[..., :3] * {x}[..., -1:]", "{x}.repeat(2, {a})"]
REDUCTIONS = ["{x}.sum({a})", "{x} - {x}.max({a}, keepdims=True)", "{x}.argmin({a})"] * 2
REDUCTIONS += ["{x} + {y}.min()", "{x} * ({y}.sum() % 3 + {z}.max() % 2)", "{x}.prod({a})"]
REDUCTIONS += ["{x}.sum({a}, where={y} > 0, initial={k})", "{x} if {y}.sum() % 2 else {z}"]
GATHERS = ["{x}[{y} % len({x})]", "{x}[{y}]", "{x}[:, {y} % 2]", "{x}[{y} % 2, {z} % 3 - 2]"]
GATHERS += ["np.take({x}, {y} % 3, {a})", "{x}[{s}, ..., {y} % 2]", "{x}[{y} % 2, None, {s}]"]
GATHERS += ["({x} // {y} - {x}.max({a}, keepdims=True))[{z}[0] % 3, {y}[-1] % 3]"]
GATHERS += ["{x}[{y}[:, 0] % 3][:, {s}] * {k}", "{x}[{y}[:, 0] % 3][..., ::2].sum(-1)"]
MASKS = [
    "{x}[{y} > {k}]",
    "np.abs({x}[{y} > 0]) // {k}",
    "{x}[{y}.sum(-1) > 0]",
    "{x} + {y}[{z} > 0].sum()",
    "({x}[(m := {y} > 0)] // {z}[m]).max() + {x}",
]
SOURCES = ["np.zeros_like({x})", "np.ones({x}.shape, int)", "np.full_like({x}, {k})"]
SOURCES += ["np.arange({x}.size).reshape({x}.shape)", "{x} + np.arange({x}.shape[-1])"]
SOURCES += ["np.roll({x}, {k}, {a}) + np.arange({x}.size).reshape({x}.shape)"]
SOURCES += ["np.arange({x}.size).reshape({x}.shape) * np.roll({x}, {k}, {a})"]
WRITES = ["{x}[{s}] = {y}[{t}]", "{x}[{s}] += {k}", "{x}[1:-1] = {x}[2:] + {x}[:-2]", "{x} += {y}"]
WRITES += ["{x}[..., {s}] = {x}[..., {t}]", "{x}[{s}, {t}] = {k}", "{x}[...] = {y}", "{x} //= {y}"]
WRITES += ["{x}[1:-1, 1:-1] = {x}[2:, 1:-1] - {x}[:-2, 1:-1] + {x}[1:-1, 2:] * {y}[1:-1, :-2]"]
WRITES += ["{x} -= {x}.sum({a}, keepdims=True)", "{x}[m] = {k} // {x}[(m := {y} > 1)] + {z}[m]"]
WRITES += ["{x}[{y} < 2] += {k}", "{x}[{y} > 0] = {z}[{y} > 0] * 2 // {x}[{y} > 0]"]
WRITES += [
    "{x} += np.roll({x}, {k}, {a}) - np.roll({y}, -1, 0)",
    "{x}[{s}] = np.roll({x}, 1, 0)[{s}]",
]
WRITES += ["{x}[..., 0], {x}[..., {k}] = {y}[..., 1] + 1, {z}[..., 0]"]
SUBSCRIPTS = ["1:", ":-1", "1:-1", "2:", ":-2", "::2", "::-1", ":", "0", "-1", "1", ":1", "-1:"]
SHAPES = [(12, 12), (40, 3), (24, 10), (6, 4, 10), (96,), (3, 30)]


def _line(chance, variables, new):
    arrays = [name for name, x in variables.items() if np.ndim(x) and name not in "_m"]
    families = [ARITHMETIC, VIEWS, REDUCTIONS, GATHERS, MASKS, SOURCES, WRITES]
    (family,) = chance.choices(families, [6, 6, 3, 1, 1.5, 1, 4])
    blanks = {name: chance.choice(arrays + arrays[-2:] * 3) for name in "xyz"}
    blanks |= {name: chance.choice(SUBSCRIPTS) for name in "st"}
    text = chance.choice(family).format(**blanks, a=chance.randint(-1, 1), k=chance.randint(-2, 3))
    target = chance.choice([new, new, blanks["x"]])
    return text if family is WRITES else f"{target} = {text}"


def array_program(seed, most_lines=10, scale=1):
    chance = random.Random(seed)
    first, *rest = chance.choice(SHAPES)
    shape, layouts = (first * scale, *rest), ["dense"] * 8 + list(LAYOUTS)
    recipes = [(chance.choice(["i8", "i8", "i4"]), shape, chance.choice(layouts)) for _ in "ab"]
    variables = dict(zip("ab", Program("", recipes).arguments(), strict=True))
    lines, length = [], chance.randint(2, most_lines)
    while len(lines) < length:
        line, trial = _line(chance, variables, f"t{len(lines)}"), dict(variables)
        if not runs(line, trial):
            if chance.random() < 0.01:  # it ends in an exception
                lines.append(line)
                break
        elif all(np.size(x) < 5000 * scale for x in trial.values()) and np.ndim(trial["a"]):
            lines, variables = [*lines, line], trial
    kept = [name for name in variables if chance.random() < 0.15 or f"{name} =" in lines[-1]]
    body = [*lines, f"return ({''.join(name + ', ' for name in kept)})"]
    return Program("\n    ".join(["def program(a, b):", *body]), recipes)
