"""The names that a block of PTX sees, and the functions that read and write its operands."""

import re
from dataclasses import dataclass, field

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.threads import SHARED_BASE
from tests.ptx.types import DTYPES, bits_of, integer, literal

_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d*)")
_SUM = re.compile(r"([^+]+?)(?:\+(.+)|(-\d+))?")


@dataclass(frozen=True, slots=True)
class Register:
    slot: int
    kind: str


@dataclass(frozen=True)
class Symbol:
    """A variable in memory."""

    space: str
    address: int


@dataclass
class Target:
    """Where a label is, once the decoder has come to it; or the labels of a `.branchtargets`."""

    position: int | None = None
    table: list | None = None


@dataclass(slots=True)
class Uses:
    """The slots of the registers of one instruction."""

    touched: list = field(default_factory=list)
    """Those that it reads or writes, apart from the accumulators of a `wgmma`."""
    written: list = field(default_factory=list)
    copy: tuple | None = None
    """The target and the source of a plain `mov`."""


class Scope:
    """A register holds an array with an element for each thread, or with one element for them all.

    No array is ever changed, so registers may share one.
    """

    def __init__(self, kinds, parent=None):
        self.kinds, self.parent = kinds, parent
        self.names, self.ranges = {}, {}
        self.uses = Uses()
        """Gathers the operands of the instruction that is being decoded."""

    def inner(self):
        return Scope(self.kinds, self)

    def new_register(self, name, kind):
        self.names[name] = register = Register(len(self.kinds), kind)
        self.kinds.append(kind)
        return register

    def find(self, name):
        scope = self
        while scope:
            if found := scope.names.get(name):
                return found
            if scope.ranges and (parts := _NUMBERED.fullmatch(name)):
                count, kind = scope.ranges.get(parts[1], (0, None))
                if int(parts[2]) < count:
                    return scope.new_register(name, kind)
            scope = scope.parent
        raise Unsupported(f"unknown name {name}")

    def target(self, name):
        found = self.find(name)
        if not isinstance(found, Target):
            raise Unsupported(f"{name} is no label")
        return found

    def _register(self, name, kind, wider):
        register = self.find(name)
        if not isinstance(register, Register):
            raise Unsupported(f"{name} is no register")
        held, wanted = DTYPES[register.kind], DTYPES[kind]
        fits = held.itemsize == wanted.itemsize or (wider and held.itemsize > wanted.itemsize)
        if not fits or (register.kind == "pred") != (kind == "pred"):
            raise Unsupported(f"{name} is .{register.kind}, and cannot be an operand of type .{kind}")
        self.uses.touched.append(register.slot)
        return register.slot, held, wanted

    def reader(self, text, kind, wider=False):
        """A function of the registers. With `wider`, a larger register gives its low bits."""
        if text[0] == "!" and kind == "pred":
            positive = self.reader(text[1:], kind)
            return lambda registers: ~positive(registers)
        if text[0] in "-0123456789":
            value = literal(text, kind)
            return lambda registers: value
        if text[0] != "%" and (located := self.symbol(text)):
            address = np.array([located.address], np.uint64).astype(DTYPES[kind])
            if located.space == "shared":
                base = self.find(SHARED_BASE).slot
                return lambda registers: address + registers[base].astype(address.dtype, copy=False)
            return lambda registers: address
        slot, held, wanted = self._register(text, kind, wider)
        if held.itemsize == wanted.itemsize:
            return lambda registers: registers[slot].view(wanted)
        whole, low = bits_of(held), bits_of(wanted)
        return lambda registers: registers[slot].view(whole).astype(low).view(wanted)

    def writer(self, text, kind, wider=False):
        """A function of the registers, the lanes and a value. With `wider`, a larger register gets it extended."""
        if text == "_":
            return lambda registers, lanes, value: None
        slot, held, wanted = self._register(text, kind, wider)
        self.uses.written.append(slot)
        extends = held.itemsize > wanted.itemsize

        def write(registers, lanes, value):
            value = value.astype(wanted, copy=False)
            if extends:
                value = (value if wanted.kind == "i" else value.view(bits_of(wanted))).astype(bits_of(held))
            registers[slot] = value if lanes.whole else np.where(lanes.mask, value, registers[slot].view(value.dtype))

        return write

    def symbol(self, text):
        """The variable that `name` or `name+offset` is in, with the offset added. None for anything else."""
        base, offset = _split(text)
        found = None if base[0].isdigit() else self.find(base)
        return Symbol(found.space, found.address + offset) if isinstance(found, Symbol) else None

    def address(self, text):
        """A function of the registers that gives the value of `[base+offset]`, as int64."""
        if text[0] != "[":
            raise Unsupported(f"expected an address, got {text}")
        base, offset = _split(text[1:-1])
        found = None if base[0].isdigit() else self.find(base)
        kind = "u32" if isinstance(found, Register) and DTYPES[found.kind].itemsize == 4 else "s64"
        read, step = self.reader(base, kind), literal(str(offset), kind)
        if offset == 0:
            return lambda registers: read(registers).astype(np.int64, copy=False)
        return lambda registers: (read(registers) + step).astype(np.int64, copy=False)


def _split(text):
    found = _SUM.fullmatch(text)
    if found is None:
        raise Unsupported(f"unknown operand {text}")
    return found[1], integer(found[2] or found[3] or "0")
