"""Random NumPy functions, as source, with their arguments.

Each line is tried on real arrays as it is drawn, so that most programs run to their end and the
next line can choose operands that fit.
"""

import warnings
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import opskit
from tests.support.values import LAYOUTS

DTYPES = ["?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "f8", "m8[s]", "M8[D]"]
SCALARS = ["0", "1", "2", "3", "-2", "300", "0.5", "-1.5", "1e30", "True", "np.float32(2.5)"]
SCALARS += ["np.int8(3)", "np.nan", "np.array(2.0)"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "&", "|", "^", ">>"]
# {x}, {y} and {z} are arrays, {w} and {v} arrays or scalars, and {new} is an unused name.
EXPRESSIONS = [
    *["{x} {op} {w}", "{w} {op} {x}", "({x} {op} {w}) * {y}"] * 3,
    *("{x} > {w}", "{w} == {x}", "-{x}", "abs({x})", "~{x}", "{x} ** 2", "np.sqrt({x})"),
    *("np.fmod({x}, {w})", "divmod({x}, {w})[1]", "np.floor({x})", "np.isnan({x})"),
    *("np.where({x} > {w}, {y}, {v})", "np.where({x}, {w}, {v})", "np.clip({x}, 1, 4)"),
    *("{x}.round(1)", "{x}.astype('{wide}')", "{x}.copy()", "np.zeros_like({x})"),
    *("np.add({x}, {w}, dtype='f8')", "np.logical_and({x}, {w})", "{x}"),
    *("{x}[::-1]", "{x}[1:]", "{x}[:-1]", "{x}[..., :1]", "{x}[..., None][..., 0]", "{x}[0]"),
    *("({x} + 2j).imag", "np.conj({x} - 1j).real", "[{x} + {w}, 0][0]", "(lambda v: -v)({x})"),
]
# {own} is `np` in the fused function and `opskit` in the plain one.
INEXACT = ["{own}.exp({x})", "{own}.log({x})", "{own}.hypot({x}, {w})", "{own}.tanh({x}) + {y}"]
INEXACT += ["{own}.multiply({x} + 1j, {w} - 0.3j).real", "{own}.absolute({x} - 2j)"]
INEXACT += ["{x} - {own}.add.reduce({y} / 7, axis=0)", "{x} + {own}.multiply.reduce({y} / 3, None)"]
WRITES = [
    *["{x} {op}= {w}"] * 3,
    *("{x}[1:] {op}= {y}[:-1]", "{x}[...] = {x} * {w}", "{x}[{x} > {w}] = {small}"),
    *("np.subtract({y}, {w}, out={x})", "np.multiply({y}, {w}, out={x}, where={z} > 1)"),
    *("{x}[:1] = {small}", "{x}[::-1] = {x}", "{x}[...] = {y} > {w}", "{x}.flat[0] = 1"),
]
BREAKS = [
    *("{new} = np.sort({x} != 0)", "{new} = np.asarray({x})", "{new} = np.array({x})"),
    *("{new} = {x}.T.T", "{new} = {x}[[0] * len({x})]", "{new} = np.flip({x})", "{x}.fill(2)"),
    *(
        "{new} = {x} if ({x} > {w}).any() else {y}",
        "{new} = np.ma.array({x}).data.view(np.ndarray)",
    ),
    *("{new} = {x} - ({y} > {w}).sum()", "{new} = {x} * ({y} > 1).mean(axis=0)"),
    *("{new} = ({x} {op} {w}).astype('?').max(axis=-1, keepdims=True)", "repr({x}[:1])"),
    *("{new} = np.ones({x}.shape, {x}.dtype)", "{x}[({x} > 1).nonzero()] = 2", "del {x}"),
]
CONTEXTS = {
    "{}": 12,
    "with np.errstate(all='ignore'):\n    {}": 1,
    "with np.errstate(divide='raise'):\n    {}": 1,
    "with np.errstate(invalid='ignore', under='warn'):\n    {}": 1,
    "for _ in range(2):\n    {}": 1,
    "try:\n    with np.errstate(all='raise'):\n        {}\n"
    "except FloatingPointError:\n    return (a,)": 0.5,
}


class Program(NamedTuple):
    source: str
    recipes: list  # for each argument: dtype, shape and layout, or the number of one that it views

    def __repr__(self):
        return f"Program({self.source!r}, {self.recipes})\n{self.source}"

    def function(self):
        namespace = {"np": np, "own": np}
        exec(self.source, namespace)
        return namespace["program"]

    def by_operators(self):
        namespace = {"np": np, "own": opskit}
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self):
        rng, made = np.random.default_rng(0), []
        for recipe in self.recipes:
            if isinstance(recipe, int):
                made.append(made[recipe][::-1] if len(made) % 2 else made[recipe])
                continue
            dtype, shape, layout = recipe
            values = rng.integers(-3 * (dtype[0] in "ifm"), 7, shape).astype(dtype)
            if dtype[0] == "f":
                values[rng.random(shape) < 0.4] *= 0.3
            made.append(LAYOUTS[layout](values))
        return made


@st.composite
def _recipes(draw, rows):
    shapes = [(rows, 3)] * 4 + [(3,), (rows, 1)]
    fresh = st.tuples(*map(st.sampled_from, (DTYPES, shapes, ["dense"] * 4 + list(LAYOUTS))))
    recipes = [(draw(st.sampled_from(DTYPES)), shapes[0], draw(fresh)[2])]
    recipes += draw(st.lists(fresh, min_size=1, max_size=2))
    return recipes + draw(st.lists(st.integers(0, 1), max_size=1))


def _fill(random, template, arrays, new):
    def array():
        return random.choice(arrays + arrays[-2:] * 2)

    def operand():
        return array() if random.random() < 0.6 else random.choice(SCALARS)

    blanks = {name: array() for name in "xyz"} | {name: operand() for name in "wv"}
    return template.format(
        **blanks,
        new=new,
        own="own",
        op=random.choice(OPERATORS),
        small=random.choice(["0", "1", "2.5"]),
        wide=random.choice(["f2", "f4", "f8", "?"]),
    )


def runs(line, variables):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exec(line.replace("return (a,)", "raise"), {"np": np, "own": np}, variables)
        except (ArithmeticError, IndexError, TypeError, ValueError):
            return False
    return True


@st.composite
def programs(draw, rows=5, most_lines=8, breaks=1, inexact=False):
    recipes, random = draw(_recipes(rows)), draw(st.randoms(use_true_random=True))
    names = "abcd"[: len(recipes)]
    variables = dict(zip(names, Program("", recipes).arguments(), strict=True))
    lines, length = [], draw(st.integers(2, most_lines))
    while len(lines) < length:
        arrays = [name for name, x in variables.items() if name != "_" and np.ndim(x)]
        (templates,) = random.choices([EXPRESSIONS, WRITES, BREAKS], [5, 3, breaks])
        template = "{new} = " * (templates is EXPRESSIONS) + random.choice(
            templates + INEXACT * 4 * (inexact and templates is EXPRESSIONS)
        )
        if template.startswith("del") and len(arrays) < 3:
            continue
        line = _fill(random, template, arrays, f"t{len(lines)}")
        line = random.choices(list(CONTEXTS), list(CONTEXTS.values()))[0].format(line)
        if "del" in line and "for" in line:
            continue
        if runs(line, variables):
            lines.append(line)
        elif random.random() < 0.03:  # it ends in an exception
            lines.append(line)
            break
    returned = [name for name in variables if name != "_" and random.random() < 0.5]
    body = "\n".join([*lines, f"return ({''.join(name + ', ' for name in returned)})"])
    header = f"def program({', '.join(names)}):"
    return Program("\n    ".join([header, *body.splitlines()]), recipes)
