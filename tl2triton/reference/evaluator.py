"""Runs a whole program: binds its arguments, then launches each kernel's blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tl2triton.ir import sizes
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.printing import with_lines
from tl2triton.ir.program import Kernel, Program
from tl2triton.reference import control, memory, scalars
from tl2triton.reference.coroutines import Scheduler
from tl2triton.reference.lanes import AGENT, THREAD, Lanes, Task
from tl2triton.reference.machine import Call, Launch, Machine, TritonCaller
from tl2triton.reference.monitor import Monitor


def evaluate(program: Program, args: Sequence[Any], *, triton_caller: TritonCaller | None = None) -> None:
    """Runs `program` on one argument for each of its parameters: CPU tensors, changed in place, scalars or None."""
    execute(program, bind(program, args, Monitor(), triton_caller))


def evaluate_at(program: Program, addresses: Mapping[Buffer, int], values: dict[Var, sizes.Number]) -> None:
    """For a call whose arguments are checked, and whose sizes are known."""
    execute(program, _placed(program, Call(values, Monitor(), None), addresses))


def bind(program: Program, args: Sequence[Any], monitor: Monitor, triton_caller: TritonCaller | None) -> Call:
    if len(args) != len(program.params):
        raise TypeError(f"{program.name} has {len(program.params)} parameters, got {len(args)} arguments")
    call = Call(sizes.bind(program, args), monitor, triton_caller)
    given = ((x, arg) for x, arg in zip(program.params, args, strict=True) if isinstance(x, Buffer) and arg is not None)
    return _placed(program, call, {tensor: _address(tensor, arg, call) for tensor, arg in given})


def _placed(program: Program, call: Call, addresses: Mapping[Buffer, int]) -> Call:
    for tensor, address in addresses.items():
        call.memory[tensor] = memory.at_address(address, call.span(tensor))
    for workspace in program.workspaces:
        call.memory[workspace] = np.full(call.span(workspace), memory.UNDEFINED, np.uint8)
    return call


def _address(param: Buffer, arg: Any, call: Call) -> int:
    if isinstance(arg, int):
        return arg
    if arg.device.type != "cpu":
        raise ValueError(f"{param.name}: the reference evaluator needs a CPU tensor, got one on {arg.device}")
    if call.span(param) > arg.untyped_storage().nbytes() - arg.storage_offset() * arg.element_size():
        shape = tuple(call.geometry(param)[0])
        raise ValueError(f"{param.name}: expected {param.dtype} of shape {shape}, got {arg.dtype} {tuple(arg.shape)}")
    return arg.data_ptr()


def execute(program: Program, call: Call) -> None:
    for check in program.checks:
        if not sizes.evaluate(check.condition, call.values):
            raise ValueError(f"{check.loc}: {check.text or 'the arguments break this condition'}")
    with np.errstate(all="ignore"):
        for kernel in program.kernels:
            if sizes.evaluate(kernel.condition, call.values):
                _launch(with_lines(kernel), call)
                call.monitor.grid_barrier()


def _launch(kernel: Kernel, call: Call) -> None:
    """Runs the blocks in order, each as far as it can go, and comes back to those that wait for others."""
    grid = [max(sizes.evaluate(extent, call.values), 0) for extent in kernel.grid]
    launch = Launch(call, kernel, math.prod(grid))
    threads = np.arange(kernel.threads, dtype=np.int32)
    shared = {var: scalars.constant(value, var.dtype) for var, value in call.values.items()}
    shared |= {THREAD: threads, AGENT: threads, kernel.thread: threads.astype(kernel.thread.dtype.numpy)}
    everyone = frozenset(range(kernel.threads))
    waiting: dict[tuple[int, ...], Scheduler] = {}

    def advance(block: tuple[int, ...]) -> bool:
        moved = waiting[block].advance()
        if not waiting[block].running:
            del waiting[block], launch.machines[block]
            call.monitor.block_ended(block)
            if call.follower:
                call.follower.block_ended(block)
        return moved

    for z, y, x in itertools.product(*map(range, reversed(grid))):
        machine, task = Machine(launch, (x, y, z)), Task((x, y, z), everyone)
        launch.machines[task.block] = machine
        ids = {var: scalars.constant(n, var.dtype) for var, n in zip(kernel.blocks, task.block, strict=True)}
        machine.scheduler.start(task, control.run(machine, kernel.body, Lanes(kernel.threads, task, shared | ids)))
        waiting[task.block] = machine.scheduler
        advance(task.block)
    while waiting:
        if not sum(map(advance, list(waiting))):
            raise next(iter(waiting.values())).deadlock()
