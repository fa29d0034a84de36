"""The instructions of a listing of sm_90 machine code, and the registers that each reads and writes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

Registers = frozenset[int]

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@(!?U?P\w) +)?([A-Z][\w.]*) ?([^;]*);")
_RESULT = re.compile(r"^(?:!?P\w+, )?R(\d+)")
_READS_ONLY = ("ST", "RED", "BR", "BAR", "RET", "CALL", "SYNCS", "R2UR", "WARPSYNC", "NANOSLEEP")
_FOUR_WIDE = re.compile(r"\.128|\.4$|^HMMA.*\.F32|^IMMA")
_TWO_WIDE = re.compile(r"\.64|WIDE|CS2R$|\.2$|^HMMA|^D(?:ADD|MUL|FMA)|^[FI]2[FI]\.[FSU]64")
_SHAPE = re.compile(r"\.64x(\d+)x\d+\.(\w+)")


def _from(first: str, count: int) -> Registers:
    return frozenset(range(int(first), int(first) + count))


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str
    name: str
    operands: str

    @property
    def last_number(self) -> int:
        return int(self.operands.rpartition("0x")[2], 16)

    @property
    def is_product(self) -> bool:
        return "GMMA" in self.name

    @property
    def is_move(self) -> bool:
        return self.name == "MOV" or self.name.startswith("IMAD.MOV")

    @property
    def width(self) -> int:
        """How many registers its result, or the value that it stores, takes."""
        if self.is_product and (shape := _SHAPE.search(self.name)):
            return int(shape[1]) // (4 if shape[2] == "F16" else 2)
        return 4 if _FOUR_WIDE.search(self.name) else 2 if _TWO_WIDE.search(self.name) else 1

    @cached_property
    def written(self) -> Registers:
        first = _RESULT.match(self.operands)
        return _from(first[1], self.width) if first and not self.name.startswith(_READS_ONLY) else frozenset()

    @cached_property
    def read(self) -> Registers:
        if self.is_product:
            return self.inputs | (frozenset() if "!UPT" in self.operands else self.written)
        sources = _RESULT.sub("", self.operands) if self.written else self.operands
        read = frozenset(map(int, re.findall(r"\bR(\d+)", sources)))
        stored = re.search(r"\], R(\d+)", sources)
        return read | _from(stored[1], self.width) if stored else read

    @cached_property
    def inputs(self) -> Registers:
        """The registers of a product's left operand and, if that is sparse, of the places of its values."""
        found = re.match(r"R\d+, R(\d+)", self.operands) if self.is_product else None
        left = _from(found[1], 4) if found else frozenset()
        places = re.search(r"\]\S*, R\w+, (?:!?UP\w, )?R(\d+)", self.operands) if "GMMA.SP" in self.name else None
        return left | {int(places[1])} if places else left


def parse(sass: str) -> list[Instruction]:
    return [Instruction(int(at, 16), guard, name, rest.strip()) for at, guard, name, rest in _LINE.findall(sass)]
