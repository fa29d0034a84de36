"""The functions that the driver supplies: `vprintf` and `__assertfail`."""

import re

import numpy as np

from tests.ptx.faults import Trap, Unsupported
from tests.ptx.memory import WINDOWS

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z)?(.)")


class _Thread:
    """One thread's view of memory, by generic addresses."""

    def __init__(self, machine, thread):
        self._machine, self._threads = machine, np.array([thread])

    def number(self, address, dtype):
        size, memory = np.dtype(dtype).itemsize, self._machine.spaces["generic"]
        return memory.load(self._machine, self._threads, np.array([address]), size).view(dtype).item()

    def argument(self, offset, dtype="i8"):
        return self.number(WINDOWS["local"] + offset, dtype)

    def string(self, address):
        text = bytearray()
        while byte := self.number(address + len(text), "u1"):
            text.append(byte)
        return text.decode()


def _formatted(thread, template, address):
    """Each value lies at the next multiple of its size. Returns the text and the count of values."""
    values = []

    def convert(found):
        nonlocal address
        flags, length, letter = found.groups()
        if letter == "%":
            return "%"
        if letter not in "diuxXocpsfFeEgG":
            raise Unsupported(f"unknown conversion {found[0]} in a format")
        size = 8 if letter in "psfFeEgG" or length in ("l", "ll", "z") else 4
        address += -address % size
        values.append(thread.number(address, f"{'f' if letter in 'fFeEgG' else 'i' if letter in 'di' else 'u'}{size}"))
        address += size
        if letter == "p":
            return hex(values[-1])
        return f"%{flags}{letter}" % (thread.string(values[-1]) if letter == "s" else values[-1])

    return _CONVERSION.sub(convert, template), len(values)


def call(name, offsets):
    """The action for a call whose results and arguments lie at these offsets in local memory."""

    def print_each(machine, lanes):
        result, template, values = offsets
        strings, counts = {}, []
        for thread in (_Thread(machine, number) for number in lanes.threads):
            if (address := thread.argument(template)) not in strings:
                strings[address] = thread.string(address)
            text, count = _formatted(thread, strings[address], thread.argument(values))
            print(text, end="")
            counts.append([count])
        rows = np.array(counts, np.int32).view(np.uint8)
        machine.spaces["local"].store(machine, lanes.threads, np.full(lanes.count, result), rows)

    def fail(machine, lanes):
        thread, (message, file, line, *_) = _Thread(machine, lanes.threads[0]), offsets
        place = f"{thread.string(thread.argument(file))}:{thread.argument(line, 'u4')}"
        who = machine.threads.name(lanes.threads[0])
        raise Trap(f"device assertion failed in {who}, at {place}: {thread.string(thread.argument(message))}")

    if name not in ("vprintf", "__assertfail"):
        raise Unsupported(f"unknown function {name}")
    return print_each if name == "vprintf" else fail
