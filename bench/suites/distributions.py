"""The distributions, shuffles and samples, beside NumPy's `default_rng` and PyTorch."""

from functools import partial

import numpy as np

import opskit
from bench.rows import SIZES, Contest, Row, Suite, peer, uniform

SIZE = SIZES[-1]


def _full(torch, size, value):
    return torch.full((size,), float(value), dtype=torch.float64)


def _in_place(method, *parameters, dtype="float64"):
    def prepare(torch, size):
        return lambda: getattr(torch.empty(size, dtype=getattr(torch, dtype)), method)(*parameters)

    return prepare


def _of_tensors(function, *parameters):
    return lambda torch, size: partial(
        getattr(torch, function), *(_full(torch, size, x) for x in parameters)
    )


def _sampled(law, *parameters):
    def prepare(torch, size):
        tensors = (torch.tensor(x, dtype=torch.float64) for x in parameters)
        return partial(getattr(torch.distributions, law)(*tensors).sample, (size,))

    return prepare


# Each is a method, its parameters, its keywords, and PyTorch's counterpart.
SINGLE = {"dtype": "float32"}
DRAWS = [
    ("standard_normal", (), {}, _in_place("normal_")),
    ("standard_normal", (), SINGLE, _in_place("normal_", **SINGLE)),
    ("normal", (1, 2), {}, _in_place("normal_", 1, 2)),
    ("lognormal", (0, 1), {}, _in_place("log_normal_", 0, 1)),
    ("standard_exponential", (), {}, _in_place("exponential_")),
    ("standard_exponential", (), SINGLE, _in_place("exponential_", **SINGLE)),
    ("exponential", (2,), {}, _in_place("exponential_", 0.5)),
    ("standard_gamma", (0.5,), {}, _of_tensors("_standard_gamma", 0.5)),
    ("gamma", (2.5, 2), {}, _sampled("Gamma", 2.5, 0.5)),
    ("chisquare", (2,), {}, _sampled("Chi2", 2)),
    ("beta", (2, 5), {}, _sampled("Beta", 2, 5)),
    ("standard_t", (5,), {}, _sampled("StudentT", 5)),
    ("poisson", (0.5,), {}, _of_tensors("poisson", 0.5)),
    ("poisson", (100,), {}, _of_tensors("poisson", 100)),
    ("binomial", (1, 0.5), {}, _of_tensors("binomial", 1, 0.5)),
    ("binomial", (1000, 0.3), {}, _of_tensors("binomial", 1000, 0.3)),
]


def contest(method, args, keywords, torch_call, size):
    calls = {
        module.__name__: partial(getattr(module.random.default_rng(0), method), *args, **keywords)
        for module in (opskit, np)
    }
    if torch_call and (torch := peer("torch")):
        calls["torch"] = torch_call(torch, size)
    return Contest(calls, 0, None)


def draw(method, args, keywords, torch_call, size):
    return contest(method, args, keywords | {"size": size}, torch_call, size)


def array_rates(size):
    rates = uniform("d", size, 0, 30)
    return contest(
        "poisson", [rates], {}, lambda torch, _: partial(torch.poisson, torch.tensor(rates)), size
    )


def permutation(size):
    return contest("permutation", [size], {}, lambda torch, _: partial(torch.randperm, size), size)


def weighted_choice(size):
    p = (weights := uniform("d", 1000, 0, 1)) / weights.sum()

    def multinomial(torch, size):
        return partial(torch.multinomial, torch.tensor(p), size, True)

    return contest("choice", [p.size, size], {"p": p}, multinomial, size)


OTHERS = {
    "poisson of an array, 0 to 30": array_rates,
    "permutation": permutation,
    "shuffle float64": lambda size: contest("shuffle", [uniform("d", size, 0, 1)], {}, None, size),
    "choice of 1000 with p": weighted_choice,
    "choice of a tenth, no replacement": lambda size: contest(
        "choice", [size, size // 10, False], {}, None, size
    ),
}


def rows():
    for method, args, keywords, torch_call in DRAWS:
        name = f"{method}({', '.join(map(str, [*args, *keywords.values()]))})"
        goal = 3 if method == "standard_normal" else 1
        yield Row(name, SIZE, partial(draw, method, args, keywords, torch_call), over_best=goal)
    for name, prepare in OTHERS.items():
        yield Row(name, SIZE, prepare, over_best=1)


def call_price(rng, paths, spot=100.0, strike=105.0, rate=0.03, volatility=0.2):
    drift = rate - volatility**2 / 2
    final = spot * np.exp(drift + volatility * rng.standard_normal(paths))
    return np.exp(-rate) * np.maximum(final - strike, 0).mean()


def pricer(size):
    """The two streams differ, so the prices agree only within their sampling error."""
    calls = {
        "opskit": partial(opskit.fuse(call_price), opskit.random.default_rng(0), size),
        "numpy": partial(call_price, np.random.default_rng(0), size),
    }
    return Contest(calls, 0, 20 / size**0.5)


SUITES = [
    Suite(
        "Distributions",
        list(rows()),
        mean_over_best=2.5,
        about="Each call allocates its result. The dtype is float64 or int64 unless it is named.",
    ),
    Suite(
        "A Monte Carlo pricer",
        [Row("European call", SIZE, pricer, over_numpy=6)],
        about="One function, fused with opskit's generator and plain with NumPy's.",
        with_memory=True,
    ),
]
