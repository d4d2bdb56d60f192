"""PTX text to functions, scopes and statements. Operands stay text until they are first run."""

import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import UnsupportedError

_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|("[^"\n]*")', re.DOTALL)
_TOP_LEVEL = re.compile(
    r"""\s*(?:
        \.(?P<setting>version|target|address_size|file)\s+(?P<value>[^\n]*)
      | \.section\s[^{]*\{[^}]*\}
      | (?:\.(?:visible|extern|weak)\s+)*\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?
        \s*(?P<name>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?(?P<tuning>[^{;]*)(?P<end>[{;])
      | (?P<variable>\.[^;]+);
    )""",
    re.VERBOSE,
)
_IN_BODY = re.compile(
    r"""\s*(?:
        (?P<open>\{) | (?P<close>\}) | (?P<label>[\w$]+)\s*:(?!:) | \.loc\s(?P<location>[^\n]*)
      | (?P<declaration>\.[^;]+); | (?P<instruction>[^;]+); | ;
    )""",
    re.VERBOSE,
)
_INSTRUCTION = re.compile(r"(?:@(!?\s*[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
_VARIABLE = re.compile(
    r"((?:\s*\.\w+(?:\s+\d+)?)+)\s+([\w$%]+)\s*(?:\[(\d*)\])?\s*(?:=(.*))?", re.S
)
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.DOTALL)
_TYPE = re.compile(r"\.(?:[bsuf]|bf)(8|16|32|64|128)\b")


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    item_size: int
    size: int
    alignment: int
    initial: list[str]


class Register(NamedTuple):
    key: str
    bits: int


class Scope:
    """The names declared between one pair of braces."""

    _serials = itertools.count()

    def __init__(self, parent=None, function=None):
        self.parent = parent
        self.function = function or (parent and parent.function)
        self.serial = next(self._serials)
        self.names = {}  # to a Register, a Variable, a label's index, or a table of labels
        self.families = {}  # `%r<9>` is {"%r": (9, bits)}

    def find(self, name):
        if (found := self.names.get(name)) is not None:
            return found
        prefix = name.rstrip("0123456789")
        count, bits = self.families.get(prefix, (0, 0))
        if prefix != name and int(name[len(prefix) :]) < count:
            found = self.names[name] = self._register(name, bits)
            return found
        return self.parent.find(name) if self.parent else None

    def declare_registers(self, type_name, names):
        bits = {"pred": 1, "f16x2": 32, "bf16x2": 32}.get(type_name) or int(
            type_name.lstrip("bsuf")
        )
        for name in split_operands(names):
            prefix, _, count = name.partition("<")
            if count:
                self.families[prefix] = (int(count[:-1]), bits)
            else:
                self.names[name] = self._register(name, bits)

    def _register(self, name, bits):
        return Register(f"{name}#{self.serial}", bits)


class Statement(NamedTuple):
    text: str
    scope: Scope
    offset: int
    location: str | None

    def parts(self):
        """The guard (or None), the dotted opcode and the operands."""
        match = _INSTRUCTION.match(self.text)
        if not match:
            raise UnsupportedError("cannot parse this instruction")
        return match[1], match[2], split_operands(match[3])


@dataclass(eq=False)
class Function:
    name: str
    is_entry: bool
    parameters: list[Variable]
    results: list[Variable]
    tuning: dict[str, tuple[int, ...]]
    statements: list[Statement] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)


def split_operands(text):
    if text and not ("{" in text or "[" in text or "(" in text):
        return [operand for operand in map(str.strip, text.split(",")) if operand]
    return [operand.strip() for operand in _OPERAND.findall(text)]


def _variable(text):
    match = _VARIABLE.fullmatch(text.strip())
    space = match and re.search(r"\.(param|local|shared|global|const)\b", match[1])
    item = match and _TYPE.search(match[1])
    if not (space and item):
        raise UnsupportedError(f"cannot parse the declaration `{text.strip()}`")
    item_size = int(item[1]) // 8
    # After `.ptr`, an alignment describes what is pointed at.
    alignment = re.search(r"\.align\s+(\d+)", match[1].partition(".ptr")[0])
    initial = split_operands((match[4] or "").strip().strip("{}"))
    count = 1 if match[3] is None else int(match[3] or len(initial))
    alignment = int(alignment[1]) if alignment else item_size
    return Variable(match[2], space[1], item_size, item_size * count, alignment, initial)


def _variables(text):
    return [_variable(part) for part in (text or "").split(",") if part.strip()]


class Module:
    def __init__(self, ptx):
        self.text = _COMMENT.sub(lambda m: m[1] or "\n" * m[0].count("\n"), ptx).rstrip("\0 \t\n")
        self.scope = Scope()
        self.functions = {}
        self.variables = []
        self.files = {}
        self.target = ""
        position = 0
        while position < len(self.text):
            match = self._match(_TOP_LEVEL, position)
            position = match.end()
            if match["setting"] == "target":
                self.target = match["value"].split(",")[0].strip()
            elif match["setting"] == "file":
                self.files[match["value"].split()[0]] = "/".join(match["value"].split('"')[1::2])
            elif match["variable"]:
                self._declare(_variable(match["variable"]), self.scope, self.variables)
            elif match["end"] == "{":
                position = self._function(match)

    def describe(self, statement):
        """`line 12 (kernel.py:3) `add.s32 ...``, for messages."""
        text = re.sub(r"\{([^,}]+),[^}]{40,}\}", r"{\1, ...}", " ".join(statement.text.split()))
        source = ""
        if statement.location:
            file, line = statement.location.split()[:2]
            source = f" ({self.files.get(file, '?').rpartition('/')[2]}:{line})"
        return f"line {self._line(statement.offset)}{source} `{text}`"

    def _line(self, offset):
        return self.text.count("\n", 0, offset) + 1

    def _match(self, pattern, position):
        match = pattern.match(self.text, position)
        if not match:
            rest = self.text[position:].lstrip()
            line = self._line(len(self.text) - len(rest))
            raise UnsupportedError(f"cannot parse line {line}: `{rest[:60]}`")
        return match

    @staticmethod
    def _declare(variable, scope, owner):
        scope.names[variable.name] = variable
        owner.append(variable)

    def _function(self, header):
        tuning = {
            name: tuple(map(int, re.findall(r"\d+", values)))
            for name, values in re.findall(r"\.(\w+)([\d\s,]*)", header["tuning"])
        }
        parameters, results = _variables(header["parameters"]), _variables(header["results"])
        function = Function(header["name"], header["kind"] == "entry", parameters, results, tuning)
        self.functions[function.name] = function
        scope = body = Scope(self.scope, function)
        scope.names.update((variable.name, variable) for variable in parameters + results)
        position, location = header.end(), None
        while scope is not self.scope:
            match = self._match(_IN_BODY, position)
            position, kind = match.end(), match.lastgroup
            if kind == "instruction":
                function.statements.append(
                    Statement(match[kind], scope, match.start(kind), location)
                )
            elif kind == "open":
                scope = Scope(scope)
            elif kind == "close":
                scope = scope.parent
            elif kind == "label":
                scope.names[match[kind]] = len(function.statements)
            elif kind == "location":
                location = match[kind]
            elif kind == "declaration" and match[kind].startswith(".branchtargets"):
                table = next(reversed(scope.names))  # the label just before
                scope.names[table] = split_operands(match[kind].removeprefix(".branchtargets"))
            elif kind == "declaration" and not match[kind].startswith(".pragma"):
                if registers := _REGISTERS.match(match[kind]):
                    scope.declare_registers(*registers.groups())
                else:
                    self._declare(_variable(match[kind]), scope, function.variables)
        function.statements.append(Statement("ret", body, position, None))
        return position
