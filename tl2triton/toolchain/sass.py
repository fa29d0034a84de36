"""Reads sm_90 machine code for the known faults of ptxas. No interpreter can show them."""

from __future__ import annotations

import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d )?([A-Z][\w.]*) ?([^;]*);")
_RESULT = re.compile(r"^(?:!?P\w+, )?R(\d+)")
_READS_ONLY = ("ST", "RED", "BRA", "SYNCS", "R2UR")


class _Instruction(NamedTuple):
    address: int
    name: str
    operands: str

    @property
    def last_number(self) -> int:
        return int(self.operands.rpartition("0x")[2], 16)

    @property
    def width(self) -> int:
        """How many registers its result, or the value that it stores, takes."""
        return 4 if re.search(r"\.128|\.4$", self.name) else 2 if re.search(r"\.64|WIDE|CS2R$|\.2$", self.name) else 1

    @property
    def written(self) -> set[int]:
        first = _RESULT.match(self.operands)
        if not first or self.name.startswith(_READS_ONLY) or "GMMA" in self.name:
            return set()
        return {int(first[1]) + n for n in range(self.width)}

    @property
    def read(self) -> set[int]:
        sources = _RESULT.sub("", self.operands) if self.written else self.operands
        read = self.left_operand | {int(number) for number in re.findall(r"\bR(\d+)", sources)}
        stored = re.search(r"\], R(\d+)", sources)
        return read | {int(stored[1]) + n for n in range(self.width)} if stored else read

    @property
    def left_operand(self) -> set[int]:
        """The registers that a product reads its left operand from."""
        found = re.match(r"R\d+, R(\d+)", self.operands) if "GMMA" in self.name else None
        return {int(found[1]) + n for n in range(4)} if found else set()


def disassemble(cubin: bytes) -> str:
    return dump(cubin, "--dump-sass")


def dump(cubin: bytes, option: str) -> str:
    """What cuobjdump prints."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.check_output(command, text=True, env={"PATH": os.path.dirname(command[0])})


def faults(sass: str, products: int = 0) -> list[str]:
    """With `products`, the number of them in the PTX, it is also a fault to have dropped one."""
    code = [_Instruction(int(address, 16), name, rest) for address, name, rest in _INSTRUCTION.findall(sass)]
    found = list(_unset_descriptors(code))
    lost = (x for x in code if x.name == "VIADD.16x2" and x.operands.strip().endswith(", 0x0"))
    found += [f"the packed addition at {x.address:#x} has lost its constant" for x in lost]
    found += _dropped_products(code, products) if products else ()
    for body, after in _product_loops(code):
        found += (*_lost_operands(body, after), *_early_writes(body))
    return found


def _dropped_products(code: Sequence[_Instruction], products: int) -> Iterator[str]:
    """ptxas closes a group with a product into RZ where it has no real one at hand."""
    marks = [x for x in code if "GMMA" in x.name or x.name == "WARPGROUP.ARRIVE"]
    for first, second in itertools.pairwise(marks):
        if "GMMA" not in first.name and second.operands.strip().startswith("RZ"):
            yield f"the group at {first.address:#x} holds no product"
    if sum("GMMA" in x.name and not x.operands.strip().startswith("RZ") for x in marks) < products:
        yield "a product is missing"


def _unset_descriptors(code: list[_Instruction]) -> Iterator[str]:
    """Products whose descriptor is computed from a uniform register that nothing has set."""
    known: set[int] = set()
    for address, name, operands in code:
        if "GMMA" in name and (found := re.search(r"gdesc\[UR(\d+)", operands)):
            first, end = int(found[1]), int(found[1]) + 4
            if not known.issuperset(range(first if re.match(r"R\d+, gdesc", operands) else first + 2, end)):
                yield f"the product at {address:#x} has a descriptor that was never set"
        elif result := re.match(r"(?:U?P\w+, )?UR(\d+)", operands):
            sources = {int(number) for number in re.findall(r"UR(\d+)", operands)[1:]}
            registers = {int(result[1]) + n for n in range(2 if re.search(r"\.64|WIDE", name) else 1)}
            known = known | registers if sources <= known or not name.startswith("U") else known - registers


def _product_loops(code: list[_Instruction]) -> Iterator[tuple[list[_Instruction], list[_Instruction]]]:
    """The body of each loop with a product, and what follows it."""
    for end, branch in enumerate(code):
        if branch.name.startswith("BRA") and branch.last_number <= branch.address:
            body = [instruction for instruction in code[:end] if instruction.address >= branch.last_number]
            names = {instruction.name for instruction in body}
            # A wait that ptxas moved past the end of the kernel also branches back.
            if any("GMMA" in name for name in names) and "EXIT" not in names:
                yield body, code[end + 1 :]


def _lost_operands(body: list[_Instruction], after: list[_Instruction]) -> Iterator[str]:
    """Writes to a left operand that the next iteration needs.

    A loop may compute the next iteration's operand in place. Then the last value that it leaves in those registers
    serves nothing else: the rest of the iteration does not read it, and after the loop only a product does.
    """
    kept: set[int] = set()
    unread: set[int] = set()
    last_writes: dict[int, int] = {}
    for instruction in body:
        kept |= instruction.left_operand - last_writes.keys()
        unread = (unread - instruction.read) | (instruction.written & kept)
        last_writes.update(dict.fromkeys(instruction.written, instruction.address))
    lost, carried = (kept & last_writes.keys()) - unread, unread
    for instruction in after:
        if not carried or instruction.name == "EXIT":
            break
        lost |= carried & (instruction.read - instruction.left_operand)
        carried -= instruction.read | instruction.written
    for address in sorted({last_writes[register] for register in lost}):
        yield f"{address:#x} overwrites an operand that the next iteration needs"


def _early_writes(body: list[_Instruction]) -> Iterator[str]:
    """Writes to a left operand that a product may still be reading."""
    groups: list[set[int]] = [set()]
    for instruction in body * 2:
        groups[-1] |= instruction.left_operand
        if "GMMA" in instruction.name and "gsb0" in instruction.operands:
            groups.append(set())
        elif instruction.name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - instruction.last_number :]
        written = instruction.written
        if any(written & group for group in groups):
            yield f"{instruction.address:#x} overwrites an operand of a running product"
