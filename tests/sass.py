"""Reads sm_90 machine code for the faults that `passes.hazards` steers round. No interpreter can show them."""

import re

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d )?([A-Z][\w.]*) ?([^;]*);")
_READS_ONLY = ("ST", "RED", "BRA", "SYNCS", "R2UR")


def _loops(code):
    """The body of each loop that has a product."""
    for end, (address, name, operands) in enumerate(code):
        if name.startswith("BRA") and (target := int(operands.rpartition("0x")[2], 16)) <= address:
            body = [entry for entry in code[:end] if entry[0] >= target]
            names = [entry[1] for entry in body]
            if any("GMMA" in name for name in names) and "EXIT" not in names:
                yield body


def _written(name, operands):
    first = re.match(r"(?:!?P\w+, )?R(\d+)", operands)
    if not first or name.startswith(_READS_ONLY) or "GMMA" in name:
        return set()
    width = 4 if ".128" in name or name.endswith(".4") else 2 if re.search(r"\.64|WIDE|CS2R|\.2$", name) else 1
    return {int(first[1]) + n for n in range(width)}


def _left_operand(name, operands):
    found = re.match(r"R\d+, R(\d+)", operands) if "GMMA" in name else None
    return {int(found[1]) + n for n in range(4)} if found else set()


def faults(sass):
    """Each place where a loop overwrites a left operand that it needs again, or that a product may still read."""
    code = [(int(address, 16), name, operands) for address, name, operands in _INSTRUCTION.findall(sass)]
    found = []
    for body in _loops(code):
        defined, kept, running, group = set(), set(), [], set()
        for address, name, operands in body * 2:
            kept |= _left_operand(name, operands) - defined
            group |= _left_operand(name, operands)
            if "GMMA" in name and "gsb0" in operands:
                running, group = [*running, group], set()
            elif name.startswith("WARPGROUP.DEPBAR"):
                running = running[max(len(running) - int(operands.rpartition("0x")[2], 16), 0) :]
            written = _written(name, operands)
            defined |= written
            if written & kept:
                found.append(f"{address:#x} overwrites an operand that the next iteration needs")
            if written & group.union(*running):
                found.append(f"{address:#x} overwrites an operand of a running product")
    return found
