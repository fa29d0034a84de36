"""Splits the text of a PTX module into functions, blocks, declarations and statements."""

import math
import re
from dataclasses import dataclass, field

from tests.ptx.faults import Unsupported
from tests.ptx.types import DTYPES, size_of

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*(?s:.*?)\*/')
_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\s+)*"
_ITEM = re.compile(
    rf"""\s*(?:
        \.loc\s+(?P<loc>\d+\s+\d+)[^\n]*
      | \.file\s+(?P<file>[^\n]*)
      | (?P<ignored>\.(?:version|target|address_size\s+64)\b[^\n]*
                 | \.section\s+\.debug\w+\s*\{{[^}}]*\}} | \.pragma[^;]*; | ;)
      | (?P<open>\{{) | (?P<close>\}})
      | (?P<label>[%\w$]+)\s*:(?!:)
      | {_LINKAGE}(?P<function>\.(?:entry|func)\b[^{{;]*)
      | {_LINKAGE}(?P<statement>[^;]+);
    )""",
    re.VERBOSE,
)
_INSTRUCTION = re.compile(r"(?:@(!?\s*[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}(?:\|[^,]+)?|\[[^\]]*\]|\([^)]*\)|[^,]+")
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_DECLARATION = re.compile(
    r"\.(reg|param|local|shared|global|const)((?:\s*\.align\s+\d+|\s*\.\w+)+)\s+([^=]+)(?:=(.*))?"
)
_DECLARATOR = re.compile(r"([%\w$]+)(?:<(\d+)>|((?:\[\d*\])*))")
_TUNING = ("maxntid", "minnctapersm", "maxnreg", "noreturn", "explicitcluster", "maxclusterrank")


@dataclass(slots=True)
class Statement:
    line: int
    text: str
    origin: tuple = ()
    """The module's table of files, and the file and line of the last `.loc`."""
    guard: str | None = None
    opcode: str = ""
    operands: list = field(default_factory=list)

    def __str__(self):
        place = f"PTX line {self.line}: {' '.join(self.text.split())}"
        if not self.origin:
            return place
        files, position = self.origin
        number, line = position.split()
        return f"{place}  (from {files.get(number, '?')}:{line})"


@dataclass
class Variable:
    space: str
    name: str
    kind: str
    align: int
    count: int | None
    """Its elements. None for an array whose size the launch gives."""
    numbered: int | None = None
    """How many registers `name<n>` declares."""
    initial: list = field(default_factory=list)

    @property
    def size(self):
        return (self.count or 0) * size_of(self.kind)


@dataclass
class Label:
    name: str


@dataclass
class Function:
    name: str
    is_entry: bool
    results: list
    params: list
    threads: int | None
    """The size of a block, where `.reqntid` fixes it."""
    cluster: int
    """The blocks in a cluster."""
    body: list | None = None
    """Variables, labels, statements, and a list for each inner block."""


@dataclass
class Module:
    variables: list = field(default_factory=list)
    functions: dict = field(default_factory=dict)


def parse(text):
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text).rstrip()
    module, blocks, files = Module(), [], {}
    function, origin, line, counted, position = None, (), 1, 0, 0
    while position < len(text):
        item = _ITEM.match(text, position)
        if item is None:
            raise Unsupported(f"the text ends in the middle of a statement: {text[position:].strip()[:80]}")
        kind, position = item.lastgroup, item.end()
        line, counted = line + text.count("\n", counted, item.start(kind)), item.start(kind)
        statement = Statement(line, item[kind], origin)
        try:
            if kind == "loc":
                origin = files, item[kind]
            elif kind == "file":
                number, path = item[kind].split(None, 1)
                files[number] = path.split('"')[1]
            elif kind == "function":
                function = _function(item[kind])
                module.functions[function.name] = function
            elif kind == "open" and (blocks or function):
                if blocks:
                    blocks[-1].append(block := [])
                else:
                    block = function.body = []
                blocks.append(block)
            elif kind == "close" and blocks:
                blocks.pop()
            elif kind == "statement" and _DECLARATION.match(item[kind]):
                (blocks[-1] if blocks else module.variables).extend(_variables(item[kind]))
            elif kind in ("label", "statement") and blocks:
                blocks[-1].append(Label(item[kind]) if kind == "label" else _instruction(statement))
            elif kind != "ignored":
                raise Unsupported("unknown directive")
        except Unsupported as fault:
            raise fault.at(statement) from None
    return module


def elements(operand):
    """The parts of `{a, b}` or `(a, b)`. Any other operand is its own one part."""
    return [part for part in operand[1:-1].split(",") if part] if operand[0] in "{(" else [operand]


def _instruction(statement):
    found = _INSTRUCTION.fullmatch(statement.text)
    if found is None:
        raise Unsupported("expected an instruction")
    statement.guard, statement.opcode = found[1] and found[1].replace(" ", ""), found[2]
    statement.operands = _OPERAND.findall("".join(found[3].split()))
    return statement


def _function(text):
    kind, results, name, params, rest = _HEADER.fullmatch(text).groups()
    threads, cluster = None, 1
    for directive, numbers in re.findall(r"\.(\w+)([^.]*)", rest):
        if directive == "reqntid":
            threads = math.prod(map(int, numbers.split(",")))
        elif directive == "reqnctapercluster":
            cluster, *others = map(int, numbers.split(","))
            if math.prod(others) != 1:
                raise Unsupported("a cluster must lie along x")
        elif directive not in _TUNING:
            raise Unsupported(f"unknown directive .{directive}")
    results, params = (
        [variable for part in (listed or "").split(",") if part.strip() for variable in _variables(part.strip())]
        for listed in (results, params)
    )
    return Function(name, kind == "entry", results, params, threads, cluster)


def _variables(text):
    space, qualifiers, declarators, initial = _DECLARATION.fullmatch(" ".join(text.split())).groups()
    # What follows `.ptr` describes the memory that a parameter points to.
    qualifiers = qualifiers.partition(".ptr")[0]
    align = re.search(r"\.align (\d+)", qualifiers)
    kind = re.sub(r"\.align \d+", "", qualifiers).strip().removeprefix(".")
    if kind not in DTYPES:
        raise Unsupported(f"unknown type .{kind}")
    values = re.findall(r"[^{},]+", (initial or "").replace(" ", ""))
    for declarator in declarators.replace(" ", "").split(","):
        found = _DECLARATOR.fullmatch(declarator)
        if found is None:
            raise Unsupported(f"cannot declare {declarator}")
        name, numbered, extents = found.groups()
        count = (len(values) or None) if extents == "[]" else math.prod(map(int, re.findall(r"\d+", extents or "")))
        yield Variable(space, name, kind, int(align[1]) if align else size_of(kind), count, int(numbered or 0), values)
