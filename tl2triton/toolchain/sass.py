"""Reads sm_90 machine code for the known faults of ptxas in products. No interpreter can show them."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d )?([A-Z][\w.]*) ?([^;]*);")
_READS_ONLY = ("ST", "RED", "BRA", "SYNCS", "R2UR")


class _Instruction(NamedTuple):
    address: int
    name: str
    operands: str

    @property
    def last_number(self) -> int:
        return int(self.operands.rpartition("0x")[2], 16)

    @property
    def written(self) -> set[int]:
        first = re.match(r"(?:!?P\w+, )?R(\d+)", self.operands)
        if not first or self.name.startswith(_READS_ONLY) or "GMMA" in self.name:
            return set()
        pair = re.search(r"\.64|WIDE|CS2R$|\.2$", self.name)
        return {int(first[1]) + n for n in range(4 if re.search(r"\.128|\.4$", self.name) else 2 if pair else 1)}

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


def faults(sass: str) -> list[str]:
    code = [_Instruction(int(address, 16), name, rest) for address, name, rest in _INSTRUCTION.findall(sass)]
    return [*_unset_descriptors(code), *(fault for body in _product_loops(code) for fault in _overwrites(body))]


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


def _product_loops(code: list[_Instruction]) -> Iterator[list[_Instruction]]:
    for end, branch in enumerate(code):
        if branch.name.startswith("BRA") and branch.last_number <= branch.address:
            body = [instruction for instruction in code[:end] if instruction.address >= branch.last_number]
            names = {instruction.name for instruction in body}
            # A wait that ptxas moved past the end of the kernel also branches back.
            if any("GMMA" in name for name in names) and "EXIT" not in names:
                yield body


def _overwrites(body: list[_Instruction]) -> Iterator[str]:
    """Writes to a left operand that the next iteration needs, or that a product may still be reading."""
    defined: set[int] = set()
    kept: set[int] = set()
    groups: list[set[int]] = [set()]
    for instruction in body * 2:
        kept |= instruction.left_operand - defined
        groups[-1] |= instruction.left_operand
        if "GMMA" in instruction.name and "gsb0" in instruction.operands:
            groups.append(set())
        elif instruction.name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - instruction.last_number :]
        written = instruction.written
        defined |= written
        if written & kept:
            yield f"{instruction.address:#x} overwrites an operand that the next iteration needs"
        if any(written & group for group in groups):
            yield f"{instruction.address:#x} overwrites an operand of a running product"
