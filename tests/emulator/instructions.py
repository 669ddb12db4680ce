"""The meaning of PTX instructions, each as a C expression. Anything else is refused."""

import re

INTEGER, FLOAT = r"[usb](?:8|16|32|64)", r"f(?:32|64)"
SCALAR = rf"{INTEGER}|{FLOAT}|pred"
_ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ORDERS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_RULES = []


class UnknownInstructionError(AssertionError):
    pass


def width(kind):
    return 1 if kind == "pred" else int(kind[1:])


def get(kind, operand):
    """An operand's bits as a value of that type."""
    return f"get_{kind}({operand})" if kind[0] == "f" else f"(({kind})({operand}))"


def put(kind, value):
    """A value as bits. A signed one is extended, since its register may be wider."""
    return f"put_{kind}({value})" if kind[0] == "f" else f"(u64)({kind})({value})"


def _builtin(name, kind, *values):
    return f"__builtin_{name}{'f' * (kind == 'f32')}({', '.join(values)})"


def rule(pattern):
    """The function takes the opcode's groups and then the source operands."""

    def register(function):
        _RULES.append((re.compile(pattern), function))
        return function

    return register


def expression(opcode, operands):
    for pattern, function in _RULES:
        if match := pattern.fullmatch(opcode):
            return function(*match.groups(), *operands)
    raise UnknownInstructionError(f"the translator does not know {opcode}")


@rule(rf"mov\.({SCALAR})")
def _(kind, a):
    return f"{a} & 1" if kind == "pred" else f"(u{width(kind)})({a})"


@rule(r"cvta(?:\.to)?\.(?:global|local|const)\.u64")
def _(a):
    return a


@rule(rf"selp\.({SCALAR})")
def _(kind, a, b, condition):
    return f"(u{width(kind)})({condition} ? {a} : {b})"


# Integers


@rule(rf"(add|sub|and|or|xor|mul(?=\.lo))(?:\.lo)?\.({INTEGER}|pred)")
def _(name, kind, a, b):
    return put(kind, f"(u64)({a}) {_SIGNS[name]} (u64)({b})")


@rule(rf"(?:mul|mad)\.(hi|wide|lo)\.({INTEGER})")
def _(part, kind, a, b, c="0"):
    wide = f"{kind[0]}{2 * width(kind)}"
    product = f"({kind[0]}128){get(kind, a)} * {get(kind, b)}"
    shift = width(kind) if part == "hi" else 0
    return put(wide if part == "wide" else kind, f"(u64)({product} >> {shift}) + {c}")


@rule(r"dp4a\.([us])32\.([us])32")
def _(left, right, a, b, c):
    products = (f"({left}8)({a} >> {k}) * ({right}8)({b} >> {k})" for k in (0, 8, 16, 24))
    return put("u32" if left == right == "u" else "s32", f"{c} + {' + '.join(products)}")


@rule(rf"(div|rem)\.({INTEGER})")
def _(name, kind, a, b):  # a GPU does not trap
    sign = "/" if name == "div" else "%"
    return put(kind, f"{get(kind, b)} ? (s128){get(kind, a)} {sign} {get(kind, b)} : -1")


@rule(rf"(min|max)\.({INTEGER})")
def _(name, kind, a, b):
    return put(kind, f"{get(kind, a)} {'<' if name == 'min' else '>'} {get(kind, b)} ? {a} : {b}")


@rule(rf"(neg|abs|not|popc|clz|brev)\.({INTEGER})")
def _(name, kind, a):
    bits, size = get(f"u{width(kind)}", a), width(kind)
    values = {
        "neg": f"-(u64){bits}",
        "abs": f"{get(kind, a)} < 0 ? -(u64){bits} : {bits}",
        "not": f"~{bits}",
        "popc": f"__builtin_popcountll({bits})",
        "clz": f"{bits} ? __builtin_clzll({bits}) - {64 - size} : {size}",
        "brev": f"reverse({bits}, {size})",
    }
    return put(kind, values[name])


@rule(r"bfind(\.shiftamt)?\.(u32|u64)")
def _(from_top, kind, a):
    position = f"(63 - __builtin_clzll({get(kind, a)}))"
    found = f"{width(kind) - 1} - {position}" if from_top else position
    return put("u32", f"{get(kind, a)} ? {found} : -1")


@rule(r"not\.pred")
def _(a):
    return f"!{a}"


@rule(rf"(shl|shr)\.({INTEGER})")
def _(name, kind, a, b):  # a count beyond the width shifts everything out
    count = f"((u32)({b}) < 64 ? (u32)({b}) : 64)"
    if name == "shl":
        return put(kind, f"(u128){get(kind, a)} << {count}")
    return put(kind, f"(s128){get(kind, a)} >> {count}")


@rule(r"shf\.(l|r)\.(wrap|clamp)\.b32")
def _(side, mode, a, b, c):
    count = f"({c} & 31)" if mode == "wrap" else f"((u32)({c}) < 32 ? (u32)({c}) : 32)"
    pair = f"((u64)({b}) << 32 | (u32)({a}))"
    return put("u32", f"{pair} << {count} >> 32" if side == "l" else f"{pair} >> {count}")


@rule(rf"bfe\.({INTEGER})")
def _(kind, a, b, c):
    return put(kind, f"extract({a}, (u8)({b}), (u8)({c}), {width(kind)}, {int(kind[0] == 's')})")


@rule(r"bfi\.(b32|b64)")
def _(kind, a, b, c, d):
    return put(kind, f"insert({a}, {b}, (u8)({c}), (u8)({d}))")


@rule(r"prmt\.b32")
def _(a, b, c):
    return f"permute({a}, {b}, {c})"


# Floats. Only rounding to nearest is known, and nothing approximate or flushed to zero.


@rule(rf"(add|sub|mul|div(?=\.rn))(?:\.rn)?\.({FLOAT})")
def _(name, kind, a, b):
    return put(kind, f"{get(kind, a)} {_SIGNS[name]} {get(kind, b)}")


@rule(rf"(fma(?=\.rn)|sqrt(?=\.rn)|abs)(?:\.rn)?\.({FLOAT})")
def _(name, kind, *operands):
    return put(kind, _builtin(name.replace("abs", "fabs"), kind, *(get(kind, x) for x in operands)))


@rule(rf"rcp\.rn\.({FLOAT})")
def _(kind, a):
    return put(kind, f"1 / {get(kind, a)}")


@rule(rf"neg\.({FLOAT})")
def _(kind, a):
    return put(kind, f"-{get(kind, a)}")


@rule(rf"copysign\.({FLOAT})")
def _(kind, sign, size):
    return f"insert({size}, {sign}, 0, {width(kind) - 1})"


@rule(rf"(min|max)\.({FLOAT})")
def _(name, kind, a, b):
    return put(kind, f"extreme({get(kind, a)}, {get(kind, b)}, {int(name == 'max')})")


# Comparisons and conversions


@rule(rf"setp\.({'|'.join(_ORDERS)})\.({INTEGER})")
def _(order, kind, a, b):
    return f"{get(kind, a)} {_ORDERS[order]} {get(kind, b)}"


@rule(rf"setp\.(eq|ne|lt|le|gt|ge|num|nan)(u?)\.({FLOAT})")
def _(order, or_unordered, kind, a, b):
    a, b = get(kind, a), get(kind, b)
    unordered = f"__builtin_isunordered({a}, {b})"
    if order in ("num", "nan"):
        return "!" * (order == "num") + unordered
    return f"{unordered} ? {int(bool(or_unordered))} : {a} {_ORDERS[order]} {b}"


@rule(rf"cvt\.({INTEGER})\.({INTEGER})")
@rule(rf"cvt\.rn\.(f16|{FLOAT})\.({INTEGER}|{FLOAT})")
@rule(rf"cvt\.({FLOAT})\.(f16|f32)")
def _(to, kind, a):
    return put(to, get(kind, a))


@rule(rf"cvt\.({'|'.join(_ROUNDINGS)})\.({INTEGER}|{FLOAT})\.({FLOAT})")
def _(rounding, to, kind, a):
    whole = _builtin(_ROUNDINGS[rounding], kind, get(kind, a))
    if to[0] == "f":
        return put(to, whole)
    span = f"((s128)1 << {width(to) - (to[0] == 's')})"
    nan = f"1ull << {width(to) - 1}" if 64 in (width(to), width(kind)) else 0
    return put(to, f"clamp({whole}, {f'-{span}' if to[0] == 's' else 0}, {span} - 1, {nan})")
