"""Reads sm_90 machine code for the known faults of ptxas. No interpreter can show them."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator

import triton

from tl2triton.toolchain.flow import Flow, Loop
from tl2triton.toolchain.instructions import Instruction, Registers, parse

_OLDEST_GROUP = 8
"""No wait leaves this many groups of products running."""

Held = frozenset[tuple[int, int]]
"""Registers, each with a number."""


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
    code = parse(sass)
    lost = (x for x in code if x.name == "VIADD.16x2" and x.operands.endswith(", 0x0"))
    found = [f"the packed addition at {x.address:#x} has lost its constant" for x in lost]
    if any(x.is_product for x in code):
        flow = Flow(code)
        found += _unset_descriptors(flow)
        found += _empty_groups(flow) if products else ()
        overwrites = {n for loop in flow.loops() for n in _lost_operands(flow, loop)}
        found += [
            f"{code[n].address:#x} overwrites an operand that the next iteration needs" for n in sorted(overwrites)
        ]
        found += _early_writes(flow)
    if sum(x.is_product and bool(x.written) for x in code) < products:
        found.append("a product is missing")
    return found


def _empty_groups(flow: Flow) -> Iterator[str]:
    """ptxas closes a group with a product into RZ where it has no real one at hand."""

    def step(x: Instruction, marks: frozenset[Instruction]) -> frozenset[Instruction]:
        return frozenset([x]) if x.is_product or x.name == "WARPGROUP.ARRIVE" else marks

    for n, marks in flow.facts(step).items():
        if flow.code[n].is_product and not flow.code[n].written and marks and not any(x.is_product for x in marks):
            yield f"the group at {min(x.address for x in marks):#x} holds no product"


def _unset_descriptors(flow: Flow) -> Iterator[str]:
    """Products whose descriptor is computed from a uniform register that no path to them has set."""

    def step(x: Instruction, known: Registers) -> Registers:
        if not (result := re.match(r"(?:U?P\w+, )?UR(\d+)", x.operands)):
            return known
        sources = {int(number) for number in re.findall(r"UR(\d+)", x.operands)[1:]}
        registers = {int(result[1]) + n for n in range(2 if re.search(r"\.64|WIDE", x.name) else 1)}
        return known | registers if sources <= known or not x.name.startswith("U") else known - registers

    for n, known in flow.facts(step).items():
        x = flow.code[n]
        if x.is_product and (found := re.search(r"gdesc\[UR(\d+)", x.operands)):
            first, end = int(found[1]), int(found[1]) + 4
            if not known.issuperset(range(first if re.match(r"R\d+, gdesc", x.operands) else first + 2, end)):
                yield f"the product at {x.address:#x} has a descriptor that was never set"


def _lost_operands(flow: Flow, loop: Loop) -> Iterator[int]:
    """Writes to a product's input that the next iteration needs.

    A loop may compute the next iteration's operand in place. Then the last value that it leaves in those registers
    serves nothing else: the rest of the iteration does not read it, and after the loop only a product does.
    """
    code = flow.code
    inputs = frozenset[int]().union(*(code[n].inputs for n in loop.body))
    if not inputs:
        return
    renewed: dict[int, Registers] = flow.facts(lambda x, written: written | (x.written & inputs), loop.body)
    kept = frozenset[int]().union(*(code[n].inputs - renewed[n] for n in loop.body))
    if not kept:
        return

    def step(x: Instruction, writers: Held) -> Held:
        if kept.isdisjoint(x.written):
            return writers
        own = () if x.is_product else ((register, x.address) for register in x.written & kept)
        return frozenset(pair for pair in writers if pair[0] not in x.written).union(own)

    writers, places = flow.facts(step, loop.body), {code[n].address: n for n in loop.body}
    ends = (step(code[n], writers[n]) for n in flow.before[loop.head] if n in loop.body)
    for register, address in {pair for end in ends for pair in end}:
        if _serves_otherwise(flow, loop, places[address], register):
            yield places[address]


def _serves_otherwise(flow: Flow, loop: Loop, writer: int, register: int) -> bool:
    """Follows a value, and its copies, to the end of an iteration or to a product after the loop."""
    pending, seen = [(n, register) for n in flow.after[writer]], set()
    while pending:
        n, holder = state = pending.pop()
        x = flow.code[n]
        starts_a_role = x.name.startswith("BRX") and n not in loop.body
        if n == loop.head or starts_a_role or state in seen:
            continue
        seen.add(state)
        holders: Iterable[int] = {holder} - x.written
        if holder in x.read:
            if holder in x.inputs and n not in loop.body:
                continue
            if not x.is_move:
                return True
            holders = {holder} | x.written
        onward = (m for m in flow.after[n] if m not in loop.body or flow.rank[m] > flow.rank[n])
        pending += [(following, each) for following in onward for each in holders]
    return False


def _early_writes(flow: Flow) -> Iterator[str]:
    """Writes to an input that a product may still be reading."""

    def step(x: Instruction, running: Held) -> Held:
        """Each register has the number of groups that were closed since its product began."""
        if x.is_product:
            running |= {(register, 0) for register in x.inputs}
            closes = "gsb0" in x.operands
            return frozenset((register, min(age + closes, _OLDEST_GROUP)) for register, age in running)
        if x.name.startswith("WARPGROUP.DEPBAR"):
            return frozenset((register, age) for register, age in running if age <= x.last_number)
        return running

    for n, running in flow.facts(step, repeats=True).items():
        x = flow.code[n]
        if running and not x.is_product and any(register in x.written for register, _ in running):
            yield f"{x.address:#x} overwrites an operand of a running product"
