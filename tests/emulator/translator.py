"""Translates a PTX module to C, a statement for each instruction."""

import re
from pathlib import Path

from tests.emulator.instructions import SCALAR, UnknownInstructionError, expression, width

PRELUDE = Path(__file__).with_name("prelude.h").read_text()
_NAME = r"[\w$]+"
_VARIABLE = re.compile(
    rf"(?:\.\w+ )*?\.(?:global|const|local|param) (?:\.align (\d+) )?\.(\w+) ({_NAME})"
    r"(?:\[(\d+)\])?(?: = \{?([^}]*)\}?)?"
)
_FUNCTION = re.compile(rf"(?:\.\w+ )*?\.(entry|func) (?:\((.*?)\) ?)?({_NAME}) ?(?:\((.*?)\))?.*")
_ACCESS = re.compile(rf"(ld|st)(?:\.(?:global|local|const|param|nc))*(?:\.v[24])?\.({SCALAR})")
_SPECIAL = re.compile(r"%(n?tid|n?ctaid)\.x")


def contractable(ptx):
    """The multiplies without a rounding mode, which the assembler may fuse with a sum."""
    return re.findall(r"\b(?:mul|mad)(?:\.ftz|\.sat)*\.f\d+\b.*", ptx)


def _statements(ptx):
    """Instructions, declarations, labels and the braces of blocks, with single spaces."""
    text = re.sub(r"//.*|^\.(version|target|address_size) .*", "", ptx, flags=re.MULTILINE)
    token = rf"\s*([{{}}]|{_NAME}:|[^;{{}}]*\.(?:entry|func)\s[^;{{]*;?|[^;]+;)"
    return [" ".join(found.split()) for found in re.findall(token, text)]


def _split(operands):
    return re.findall(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*", operands)


class Translation:
    def __init__(self, ptx):
        self.variables = set()
        self.pending = []  # what follows a function's opening brace
        self.lines = [PRELUDE, *map(self._statement, _statements(ptx))]

    def _statement(self, text):
        if text == "{":
            opening, self.pending = self.pending, []
            return " ".join(["{", *opening])
        if text == "}" or text.endswith(":"):
            return text + ";" * (text != "}")
        if match := _FUNCTION.fullmatch(text):
            return self._function(*match.groups()) + ";" * text.endswith(";")
        text = text.removesuffix(";").strip()
        if match := _VARIABLE.fullmatch(text):
            return self._variable(text, *match.groups())
        if match := re.fullmatch(r"\.reg \.\w+ (.*)", text):
            return "".join(map(self._registers, _split(match[1])))
        if text.startswith(".pragma"):
            return ""
        guard, opcode, operands = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
        action = self._instruction(opcode, _split(operands))
        return f"if ({self._value(guard)}) {{ {action} }}" if guard else action

    def _function(self, kind, result, name, parameters):
        declared = [x for x in (result or "", *(parameters or "").split(",")) if x.strip()]
        names = [_VARIABLE.fullmatch(x.strip())[3] for x in declared]
        self.variables.update(names)
        self.pending = [f"void *{x} = parameters[{at}];" for at, x in enumerate(names)]
        return f"static void {'entry' if kind == 'entry' else name}(void **parameters)"

    def _variable(self, text, alignment, kind, name, length, values):
        self.variables.add(name)
        storage = "static " * bool(re.search(r"\.(global|const)", text) and ".weak" not in text)
        contents = f" = {{{', '.join(map(self._value, _split(values)))}}}" if values else ""
        layout = f"u{width(kind)} {name}[{length or 1}] __attribute__((aligned({alignment or 8})))"
        return f"{storage}{layout}{contents};"

    def _registers(self, text):
        name, _, count = self._value(text).rstrip(">").partition("<")
        return f"u64 {', '.join([f'{name}{n}' for n in range(int(count))] if count else [name])};"

    def _value(self, operand):
        operand = operand.strip()
        if match := _SPECIAL.fullmatch(operand):
            return match[1]
        if re.fullmatch(r"0[fd][0-9A-F]{8,}", operand):
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"-?\d+|0x[0-9a-fA-F]+U?", operand):
            return f"({operand.removesuffix('U')}ull)"
        if operand in self.variables:
            return f"(OWN + (u64){operand})"
        return operand.replace("%", "_")

    def _cell(self, operand, kind, lane=0, lanes=1):
        address = " + ".join(map(self._value, operand.strip("[]").split("+")))
        kind = f"{'s' if kind[0] == 's' else 'u'}{width(kind)}"
        return f"(({kind} *)at({address}, {lanes * width(kind) // 8}))[{lane}]"

    def _parts(self, operand):
        return [self._value(part) for part in _split(operand.strip("{}() "))]

    def _instruction(self, opcode, operands):
        if opcode in ("bra", "bra.uni"):
            return f"goto {operands[0]};"
        if opcode == "ret":
            return "return;"
        if opcode in ("call", "call.uni"):
            (name,) = (x.strip() for x in operands if x[0] != "(")
            passed = [part for x in operands if x[0] == "(" for part in _split(x[1:-1])]
            return f"{name}((void *[]){{{', '.join(passed)}}});"
        if match := _ACCESS.fullmatch(opcode):
            registers, address = operands if match[1] == "ld" else operands[::-1]
            parts = self._parts(registers)
            cells = [self._cell(address, match[2], at, len(parts)) for at in range(len(parts))]
            pairs = zip(parts, cells, strict=True)
            if match[1] == "st":
                return " ".join(f"{cell} = {part};" for part, cell in pairs)
            loaded = ", ".join(f"part{at} = {cell}" for at, cell in enumerate(cells))
            moved = " ".join(f"{part} = part{at};" for at, part in enumerate(parts))
            return f"{{ u64 {loaded}; {moved} }}"
        if match := re.fullmatch(r"atom(?:\.global)?\.((?:or|and|add|min|max)\.(\w+))", opcode):
            old, cell = self._value(operands[0]), self._cell(operands[1], match[2])
            new = expression(match[1], ["old", self._value(operands[2])])
            return f"{{ u64 old = {cell}; {cell} = {new}; {old} = old; }}"
        if any(x[0] == "{" for x in operands):
            return self._repack(opcode, *map(self._parts, operands))
        if not operands:
            raise UnknownInstructionError(f"the translator does not know {opcode}")
        result, *sources = map(self._value, operands)
        return f"{result} = {expression(opcode, sources)};"

    def _repack(self, opcode, results, sources, *more):
        if more or not re.fullmatch(r"mov\.b(32|64)", opcode):
            raise UnknownInstructionError(f"the translator does not know {opcode} on vectors")
        size = int(opcode[5:]) // max(len(results), len(sources))
        if len(results) == 1:
            parts = (f"(u64)(u{size})({part}) << {size * at}" for at, part in enumerate(sources))
            return f"{results[0]} = {' | '.join(parts)};"
        kept = [(at, part) for at, part in enumerate(results) if part != "_"]
        return " ".join(f"{part} = (u{size})({sources[0]} >> {size * at});" for at, part in kept)


def translate(ptx):
    return "\n".join(Translation(ptx).lines)
