"""`tune=True`: measures the candidate plans for one tile program, and remembers the winner."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import torch

from tl2triton.cache import store
from tl2triton.cache.fingerprint import fingerprint, first_fields, later_fields
from tl2triton.codegen.launcher.helpers import off_host
from tl2triton.errors import CompileError
from tl2triton.failures import pass_over
from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer
from tl2triton.ir.program import Program
from tl2triton.passes.context import Facts, Options
from tl2triton.runtime.variant import Build

_MARGIN = 0.99
"""A plan replaces the planner's own only if it takes less than this share of its time."""


def can_measure(device: torch.device) -> bool:
    """The interpreter's times say nothing of a GPU's, and nothing can be timed while a graph is captured."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def milliseconds(function: Callable[[], Any], device: torch.device) -> float:
    from tl2triton.profiler import do_bench

    return do_bench(function, warmup=5, rep=30, return_mode="median", device=device)


def plan_key(program: str, facts: Facts, magnitudes: tuple[int, ...], device: torch.device) -> str:
    """The name of the best plan for a program's fingerprint, a kind of call and a model of device."""
    if facts.target.backend == "hip":
        # The format gives every AMD device these limits. The model tells them apart.
        facts = replace(facts, target=replace(facts.target, shared_bytes=64 << 10, registers=131072))
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return store.lasting_key(program, fingerprint(facts, magnitudes), model)


def recall(key: str, former: str | None = None) -> Options | None:
    """Releases share the store, so a plan may name an option that this one lacks. It is then measured again."""
    plan = store.load_renamed("plans", key, former or key)
    return Options(**plan) if plan is not None and plan.keys() <= asdict(Options()).keys() else None


def remember(key: str, options: Options) -> None:
    store.save("plans", key, first_fields(options) | later_fields(options))


class Rehearsal:
    """A call's arguments, with a copy in place of each tensor that the program changes."""

    def __init__(self, program: Program, written: Sequence[int], arguments: Sequence[Any]) -> None:
        read = visit.read(stmt for kernel in program.kernels for stmt in kernel.body)
        changed = {_storage(arguments[position]).data_ptr(): _storage(arguments[position]) for position in written}
        copies = {address: storage.clone() for address, storage in changed.items()}
        self.arguments, self._restored = list(arguments), {}
        for position, (param, tensor) in enumerate(zip(program.params, arguments, strict=True)):
            if isinstance(tensor, torch.Tensor) and (address := _storage(tensor).data_ptr()) in copies:
                place = (copies[address], tensor.storage_offset(), tensor.shape, tensor.stride())
                self.arguments[position] = tensor.new_empty(0).set_(*place)
                if param in read:
                    self._restored[address] = copies[address], changed[address]

    @staticmethod
    def is_possible(program: Program, written: Sequence[int], arguments: Sequence[Any]) -> bool:
        """Memory that is written through a bare address cannot be copied, and a copy of pinned memory is not pinned."""
        if any(program.params[n].name in program.host_mapped and off_host(arguments[n]) is None for n in written):
            return False
        targets = visit.written(stmt for kernel in program.kernels for stmt in kernel.body)
        named = {param for param in program.params if isinstance(param, Buffer)}.union(program.workspaces)
        has_tensors = all(isinstance(arguments[position], torch.Tensor) for position in written)
        return has_tensors and all(target.on_chip or target in named for target in targets)

    def run(self, launch: Callable[[], None]) -> None:
        """Each run reads the caller's values, not those that the last run left."""
        for copy, original in self._restored.values():
            copy.copy_(original)
        launch()


def _storage(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage()


def fastest(
    candidates: Sequence[Options], build: Callable[[Options], Build], time: Callable[[Options], float]
) -> Options:
    """The first candidate is the planner's own, and must compile; any other may fail."""

    def attempt(options: Options) -> Build | None:
        try:
            return build(options)
        except CompileError as error:
            if options is candidates[0]:
                raise
            pass_over(error, "tuning leaves this plan out")
            return None

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        builds = list(pool.map(attempt, candidates))
    distinct: dict[str, Options] = {}
    for options, built in zip(candidates, builds, strict=True):
        if built is not None:
            distinct.setdefault(built.source, options)
    times = {options: time(options) for options in distinct.values()}
    times[candidates[0]] *= _MARGIN
    return min(times, key=times.__getitem__)
