"""The table of instructions, and the forms that their meanings take.

Decoding gives an action. Most are a function `step(machine, lanes)`; the others are a `Collective` or a `Control`.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass

from tests.ptx.faults import Unsupported
from tests.ptx.types import DTYPES, FLOATS

CARRY = "%carry"
"""The name of the condition code's carry flag."""

_DECODERS, _FORMULAS = {}, {}
_LONG_NAMES = ("cp.async.bulk", "cp.reduce.async.bulk", "barrier.cluster")


class Opcode:
    """A decoder takes each modifier that it understands. One that is left over is an error."""

    def __init__(self, text):
        self.text = text
        self.name = next((name for name in _LONG_NAMES if text.startswith(f"{name}.")), text.partition(".")[0])
        self.modifiers = text.removeprefix(self.name).split(".")[1:]

    def take(self, *choices, required=False):
        """The first modifier that is among the choices, or None."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        if required:
            raise Unsupported(f"{self.text} needs one of .{', .'.join(choices)}")
        return None

    def need(self, *choices):
        return self.take(*choices, required=True)

    def has(self, modifier):
        return self.take(modifier) is not None

    def type(self, *choices):
        """The next type, which must be among the choices."""
        kind = self.take(*DTYPES)
        if kind not in choices:
            raise Unsupported(f"{self.text} needs a type among .{', .'.join(choices)}")
        return kind

    def finish(self):
        if self.modifiers:
            raise Unsupported(f"unknown modifier .{self.modifiers[0]} in {self.text}")


@dataclass
class Formula:
    """An instruction that computes registers from registers. With several results, `compute` gives a tuple."""

    compute: Callable
    results: tuple
    operands: tuple
    wider: bool = False
    """Whether its registers may be wider than its types."""
    carry_in: bool = False
    carry_out: bool = False


@dataclass
class Collective:
    """An instruction that the threads named by `members(registers)` in a warp run together."""

    step: Callable
    members: Callable


@dataclass
class Control:
    """An instruction after which threads go on only where `transfer(machine, lanes)` sends them."""

    transfer: Callable
    finish: Callable | None = None
    """What a barrier does with the count of the votes, and of the voters, as it lets threads go; or what the wait for
    an mbarrier does as it gives up."""


class Jump(Control):
    def __init__(self, targets, index=None):
        def transfer(machine, lanes):
            if index is None:
                machine.resume(targets[0].position, lanes)
                return
            chosen = index(machine.registers)
            if lanes.where(chosen >= len(targets)):
                raise Unsupported("the index is beyond the table of targets")
            for number, target in enumerate(targets):
                machine.resume(target.position, lanes.where(chosen == number))

        super().__init__(transfer)
        self.targets = targets


def decodes(*names):
    """Registers `function(opcode, scope, *operands)`, which gives an action."""

    def register(function):
        _DECODERS.update(dict.fromkeys(names, function))
        return function

    return register


def computes(*names, floats=(False,)):
    """Registers `function(opcode)`, which gives a formula. `floats` says whether its last type is a float's."""

    def register(function):
        _FORMULAS.update({(name, is_float): function for name in names for is_float in floats})
        return function

    return register


def decode(text, operands, scope):
    if formula := _formula(text):
        return _bind(formula, operands, scope)
    opcode = Opcode(text)
    decoder = _DECODERS.get(opcode.name)
    if decoder is None:
        raise Unsupported(f"unknown instruction {text}")
    if not _takes(decoder, len(operands)):
        raise Unsupported(f"{text} cannot have {len(operands)} operands")
    action = decoder(opcode, scope, *operands)
    opcode.finish()
    return action


@functools.cache
def _takes(decoder, count):
    try:
        return bool(inspect.signature(decoder).bind(*range(2 + count)))
    except TypeError:
        return False


@functools.cache
def _formula(text):
    opcode = Opcode(text)
    kinds = [modifier for modifier in opcode.modifiers if modifier in DTYPES]
    function = _FORMULAS.get((opcode.name, bool(kinds) and kinds[-1] in FLOATS))
    if function is None:
        return None
    formula = function(opcode)
    opcode.finish()
    return formula


def _bind(formula, operands, scope):
    compute, results = formula.compute, operands[0].split("|") if operands else []
    if len(operands) != 1 + len(formula.operands) or len(results) > len(formula.results):
        raise Unsupported(f"expected a result and {len(formula.operands)} operands")
    results += ["_"] * (len(formula.results) - len(results))
    reads = [scope.reader(*pair, formula.wider) for pair in zip(operands[1:], formula.operands, strict=True)]
    writes = [scope.writer(*pair, formula.wider) for pair in zip(results, formula.results, strict=True)]
    reads += [scope.reader(CARRY, "pred")] if formula.carry_in else []
    writes += [scope.writer(CARRY, "pred")] if formula.carry_out else []

    def step(machine, lanes):
        registers = machine.registers
        writes[0](registers, lanes, compute(*[read(registers) for read in reads]))

    def step_with_several_results(machine, lanes):
        registers = machine.registers
        for write, value in zip(writes, compute(*[read(registers) for read in reads]), strict=True):
            write(registers, lanes, value)

    return step if len(writes) == 1 else step_with_several_results
