"""Turns a module's entry into one list of instructions, with every call inlined and every variable placed."""

import functools
import re
from dataclasses import dataclass

import numpy as np

from tests.ptx import isa, parser
from tests.ptx.convergence import Convergence
from tests.ptx.faults import Unsupported
from tests.ptx.isa import system
from tests.ptx.isa.table import CARRY, Jump
from tests.ptx.memory import WINDOWS
from tests.ptx.scope import Scope, Symbol, Target, Uses
from tests.ptx.threads import SPECIAL_REGISTERS
from tests.ptx.types import literal


@dataclass(slots=True)
class Instruction:
    statement: parser.Statement
    guard: object
    """A function of the registers that gives the predicate, or None."""
    action: object
    uses: Uses


class Program:
    """A decoded kernel."""

    def __init__(self, text):
        self.text, self._module = text, parser.parse(text)
        entries = [function for function in self._module.functions.values() if function.is_entry]
        if len(entries) != 1:
            raise Unsupported(f"expected one entry, got {len(entries)}")
        self.entry = entries[0]
        self.code, self.labels, self.register_kinds = [], set(), []
        self.sizes = {"shared": 0, "local": 0, "param": 0, "const": 0}
        self.globals, self.constants = [], bytearray()
        """The memory of each of the module's own global variables, and of all its constant ones."""
        self._lasting = {}
        """The symbols of the variables that all calls of a function share."""
        self._outermost = outermost = Scope(self.register_kinds)
        self.special = {name: outermost.new_register(name, "u32").slot for name in SPECIAL_REGISTERS}
        outermost.new_register(CARRY, "pred")
        dynamic = [variable for variable in self._module.variables if variable.count is None]
        for variable in self._module.variables:
            if variable.count is not None:
                self._declare(variable, outermost)
        scope = outermost.inner()
        self.params = [(param, self._place(param, "param", scope).address) for param in self.entry.params]
        # Dynamic shared memory comes after all that is static, even what a function declares.
        for variable in (v for f in self._module.functions.values() for v in _variables(f.body or ())):
            if variable.space == "shared":
                self._declare(variable, Scope([]))
        for variable in sorted(dynamic, key=lambda variable: -variable.align):
            self._declare(variable, outermost)
        self._block(self.entry.body, scope, None, (self.entry.name,))
        self._append(parser.Statement(text.count("\n") + 1, "}", opcode="exit"), scope)

    @functools.cached_property
    def convergence(self):
        return Convergence(self.code)

    def _place(self, variable, space, scope):
        address = -(-self.sizes[space] // variable.align) * variable.align
        self.sizes[space] = address + variable.size
        scope.names[variable.name] = symbol = Symbol(space, address)
        return symbol

    def _declare(self, variable, scope):
        if variable.space == "reg" and variable.numbered:
            scope.ranges[variable.name] = variable.numbered, variable.kind
        elif variable.space == "reg":
            scope.new_register(variable.name, variable.kind)
        elif variable.space in ("local", "param"):
            # No function calls itself, so the parameters of each call can have their own place in local memory.
            self._place(variable, "local", scope)
        else:
            if id(variable) not in self._lasting:
                self._lasting[id(variable)] = self._allocate(variable, scope)
            scope.names[variable.name] = self._lasting[id(variable)]

    def _allocate(self, variable, scope):
        content = b"".join(_initial(text, variable.kind, scope) for text in variable.initial).ljust(
            variable.size, b"\0"
        )
        if variable.space == "global":
            room = np.zeros(variable.size + variable.align, np.uint8)
            self.globals.append(memory := room[-room.ctypes.data % variable.align :][: variable.size])
            memory[:] = np.frombuffer(content, np.uint8)
            return Symbol("global", memory.ctypes.data)
        symbol = self._place(variable, variable.space, scope)
        if variable.space == "const":
            self.constants = self.constants.ljust(symbol.address, b"\0") + content
        return symbol

    def _block(self, items, scope, end, callers):
        """`end` is where `ret` goes, or None in the entry."""
        scope.names.update((item.name, Target()) for item in items if isinstance(item, parser.Label))
        label = None
        for item in items:
            if isinstance(item, list):
                self._block(item, scope.inner(), end, callers)
            elif isinstance(item, parser.Variable):
                self._declare(item, scope)
            elif isinstance(item, parser.Label):
                self._mark(label := scope.names[item.name])
            else:
                try:
                    if item.opcode == ".branchtargets":
                        label.table = [scope.target(name) for name in item.operands]
                    elif item.opcode in ("call", "call.uni"):
                        self._call(item, scope, callers)
                    elif item.opcode in ("ret", "ret.uni"):
                        self._append(item, scope, Jump([end]) if end else isa.decode("exit", item.operands, scope))
                    else:
                        self._append(item, scope)
                except Unsupported as fault:
                    raise fault.at(item) from None

    def _mark(self, target):
        target.position = len(self.code)
        self.labels.add(target.position)

    def _append(self, statement, scope, action=None):
        guard = statement.guard and scope.reader(statement.guard, "pred")
        scope.uses = Uses()
        action = action or isa.decode(statement.opcode, statement.operands, scope)
        self.code.append(Instruction(statement, guard, action, scope.uses))
        scope.uses = Uses()

    def _call(self, statement, scope, callers):
        operands = statement.operands if statement.operands[0][0] == "(" else ["()", *statement.operands]
        results, name, arguments = parser.elements(operands[0]), operands[1], parser.elements([*operands, "()"][2])
        function = self._module.functions.get(name)
        if function is None or name in callers:
            raise Unsupported(f"cannot call {name}, which is {'recursive' if function else 'no function'}")
        given = [scope.symbol(operand) for operand in (*results, *arguments)]
        if None in given or len(given) != len(function.results) + len(function.params):
            raise Unsupported(f"expected a .param variable for each parameter of {name}")
        if function.body is None:
            self._append(statement, scope, system.call(name, [symbol.address for symbol in given]))
            return
        inner, end = self._outermost.inner(), Target()
        inner.names.update(zip((param.name for param in (*function.results, *function.params)), given, strict=True))
        if statement.guard:
            skips = scope.reader(f"!{statement.guard}", "pred")
            self.code.append(Instruction(statement, skips, Jump([end]), Uses()))
        self._block(function.body, inner, end, (*callers, name))
        self._mark(end)


def _initial(text, kind, scope):
    """The bytes of a number, or of the address of a variable."""
    name, is_generic = re.subn(r"^generic\((.*)\)", r"\1", text)
    if name[0] != "-" and (symbol := scope.symbol(name)):
        text = str(symbol.address + WINDOWS[symbol.space] * is_generic)
    return literal(text, kind).tobytes()


def _variables(items):
    for item in items:
        if isinstance(item, list):
            yield from _variables(item)
        elif isinstance(item, parser.Variable):
            yield item
