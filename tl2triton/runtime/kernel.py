"""The object that users call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from tl2triton.backends import select
from tl2triton.cache import compiles
from tl2triton.cache.corrections import uncorrected
from tl2triton.cache.fingerprint import fingerprint
from tl2triton.codegen.launcher.call import written_params
from tl2triton.errors import CompileError, located
from tl2triton.explain.page import page
from tl2triton.explain.report import Report
from tl2triton.explain.text import text
from tl2triton.failures import CacheMiss, logger
from tl2triton.hardware import device as hardware
from tl2triton.hardware.target import PORTABLE, TARGETS, Target
from tl2triton.ir.schedule import without_schedule
from tl2triton.ir.visit import c_calls
from tl2triton.lir.nodes import LoweredProgram
from tl2triton.passes.canonicalize.intrinsics import needs_threads
from tl2triton.passes.context import Facts, Options
from tl2triton.pytorch import handles, saved
from tl2triton.runtime import forks, launchers, settings, shipping, tuning
from tl2triton.runtime.dispatch import Dispatcher, Situation
from tl2triton.runtime.tilelang_api import TileLangMembers
from tl2triton.runtime.variant import Build, Variant, build, kind_of_call

MAX_VARIANTS = 16
"""After this many sets of facts for one target, a call with yet another gets the variant that assumes nothing."""

OBSERVERS: list[Callable[[Kernel], None]] = []
"""Each is called with every kernel that is made."""

saved.install()

Call = Callable[[tuple[Any, ...]], Any]
Ready = tuple[Callable[..., None], Variant]
"""A function that launches a variant, and that variant."""


class Kernel(TileLangMembers):
    """A TileLang program that can be called. CUDA tensors run on their GPU, and CPU tensors in the interpreter.

    Nothing is compiled until it is needed. `target` names the architecture whose code is shown, and interpreted.
    """

    always_sanitize: ClassVar[bool] = False
    """Whether every call is a `sanitize`. A kernel reads it at its first call."""

    def __init__(
        self,
        prim_func: Any,
        out_idx: Any = None,
        *,
        pass_configs: Mapping[Any, Any] | None = None,
        options: Options | Mapping[str, Any] | None = None,
        tune: bool = False,
        target: Any = None,
    ) -> None:
        resolved = settings.resolve(prim_func, out_idx, pass_configs, options, target)
        self.program, self.out_idx, self.pass_configs, self.options, self._target = resolved
        self.prim_func, self.tune, self.__name__ = prim_func, tune, self.program.name
        self.handle = handles.handle_for(self)
        self._lock = threading.RLock()
        self._variants: dict[tuple[Facts, select.Candidate], Variant] = {}
        self._builds: dict[tuple[Facts, Options], Build] = {}
        self._ready: dict[tuple[torch.device, Facts, Options], Ready] = {}
        self._recent: list[Ready | None] = [None]
        for observer in OBSERVERS:
            observer(self)

    def __repr__(self) -> str:
        return f"<kernel {self.program.name}({', '.join(param.name for param in self.program.params)})>"

    def __deepcopy__(self, memo: Any) -> Kernel:
        """A copy of a model shares its kernels, as it shares its functions."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the program and its settings; code is compiled again, or comes from the cache."""
        target = self._target and self._target.name
        make = partial(Kernel, pass_configs=self.pass_configs, options=self.options, tune=self.tune, target=target)
        tuned = {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}
        return make, (self.prim_func, self.out_idx), tuned

    def with_options(self, **changes: Any) -> Kernel:
        """The same program under other options."""
        options = replace(self.options, **changes)
        return Kernel(
            self.prim_func,
            self.out_idx,
            pass_configs=self.pass_configs,
            options=options,
            tune=self.tune,
            target=self._target,
        )

    # Calling

    def __call__(self, *args: Any, **named: Any) -> Any:
        """Runs the kernel, and returns its outputs: None, one tensor, or a list.

        Arguments go by position or by name, and `stream=` chooses a CUDA stream. A tensor whose storage was freed is
        refused. A negative grid extent raises `ValueError`; zero runs nothing.
        """
        if is_dynamo_compiling() or is_exporting():
            from tl2triton.pytorch.operators import traced_call

            return traced_call(self.handle, *args, **named)
        return self._with_keywords(self._call, args, named) if named else self._call(args)

    def _with_keywords(self, call: Call, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """TileLang's calls also take the stream to run on."""
        stream = None if self._has_param("stream") else named.pop("stream", None)
        with _on_stream(stream):
            return call(self.positional(args, named))

    def _has_param(self, name: str) -> bool:
        return any(param.name == name for param in self.program.params)

    def run(self, *args: Any) -> Any:
        """A call that no graph records."""
        return self._call(args)

    def launch(self, *args: Any) -> Any:
        """A call that is neither traced by `torch.compile` nor sanitized."""
        return self._launch(args)

    def arguments(self, *args: Any) -> list[Any]:
        """Checks a call, and gives an argument for every parameter, the outputs newly allocated."""
        return self._dispatcher.arguments(args)[1]

    def precompile(self, *args: Any) -> None:
        """Does all that a first call with these arguments would, short of running."""
        self._recent[0] = self._prepare(*self._dispatcher.arguments(args))

    def sanitize(self, *args: Any, **named: Any) -> Any:
        """Evaluates the program with [checks](debugging.md#the-sanitizer), and returns what a call returns."""
        return self._with_keywords(self._sanitize, args, named)

    def _sanitize(self, args: tuple[Any, ...]) -> Any:
        from tl2triton.runtime.sanitize import sanitize

        return sanitize(self.program, self.out_idx, self.arguments(*args), partial(self.launch, *args))

    def resolve(self, /, *args: Any, **named: Any) -> tuple[Kernel, tuple[Any, ...]]:
        """The kernel for a call and its arguments in order, as a decorated function gives them."""
        return self, self.positional(args, named)

    def positional(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """A call's arguments in order, where some are given by name. TileLang's flag to skip checks has no effect."""
        named = {n: value for n, value in named.items() if n != "skip_tensor_validation" or self._has_param(n)}
        rest = [param.name for param in self._dispatcher.call.inputs[len(args) :]]
        for name in named:
            if name not in rest:
                raise TypeError(f"{self.program.name} got an unknown or repeated argument {name!r}")
        if named and len(named) < len(rest):
            raise TypeError(f"{self.program.name} needs the argument {next(n for n in rest if n not in named)}")
        return (*args, *(named[name] for name in rest if named))

    # Looking inside

    @property
    def target(self) -> Target:
        """The architecture that was asked for, else the current GPU's, else the portable one."""
        return self._target or hardware.current_target()

    @cached_property
    def written(self) -> list[int]:
        """The positions of the parameters whose memory a call may change."""
        return [self.program.params.index(param) for param in written_params(self.program)]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(without_schedule(self.program), self.out_idx, self.options)

    @cached_property
    def lasting_fingerprint(self) -> str:
        """Leaves out what the keys of format v1 do not have: corrections, and the flags that only change rounding."""
        return self._lasting(bare=False)

    @cached_property
    def tuning_fingerprint(self) -> str:
        """Also leaves out the comments in Triton functions and in C."""
        return self._lasting(bare=True)

    def _lasting(self, bare: bool) -> str:
        program = uncorrected(without_schedule(self.program))
        return fingerprint(program, self.out_idx, self.options.rounding_as(Options()), bare=bare)

    def variant(self, target: Any = None) -> Variant:
        """The variant last run, if it is for `target` or none is named; else that of the usual call."""
        named, recent = settings.named_target(target), self._recent[0]
        if recent and named in (None, recent[1].facts.target):
            return recent[1]
        key = Facts(named or self.target), self.options
        if named is None and self.target is PORTABLE:
            if not any(map(needs_threads, self.program.kernels)):
                return self._tiled(*key)
            key = Facts(TARGETS["sm_90"]), self.options
        return self._builds[key].variant if key in self._builds else self.variant_for(*key)

    def lowered(self, target: Any = None) -> LoweredProgram:
        return self.variant(target).lowered

    def get_kernel_source(self, kernel_only: bool = True, *, target: Any = None) -> str:
        """The Triton or Gluon module, which needs only torch and triton."""
        return self.variant(target).module.source

    @property
    def triton_kernels(self) -> list[Any]:
        """The `@triton.jit` function of each `T.Kernel`, from the tile back end whichever one a call takes."""
        variant = self.variant()
        if any(kernel.backend != "triton" for kernel in variant.lowered.kernels):
            variant = self._tiled(variant.facts, variant.options)
        return list(variant.functions.values())

    @property
    def triton_kernel(self) -> Any:
        """The one item of `triton_kernels`, for a program with one `T.Kernel`."""
        if len(self.program.kernels) != 1:
            raise ValueError(f"{self.program.name} has {len(self.program.kernels)} kernels; use triton_kernels")
        return self.triton_kernels[0]

    def explain(self, html: bool = False, target: Any = None) -> str:
        """The likely speed problems, worst first, and what became of each buffer, loop and annotation."""
        variant = self.variant(target)
        built = next((built for built in tuple(self._builds.values()) if built.variant is variant), ())
        code = tuple(binary.code for binary in built)
        return (page if html else text)(Report(variant.lowered, variant.module, variant.facts, code))

    def build(self, target: Any = None) -> Build:
        """Compiles the code that `get_kernel_source` shows; the GPU need not be there.

        Portable code is compiled for sm_90. The result has `ptx`, `sass`, `instructions`, `registers`, `spills` and
        `shared`.
        """
        recent = self._recent[0]
        chosen = settings.named_target(target) or (recent[1].facts.target if recent else self.target)
        chosen = TARGETS["sm_90"] if chosen is PORTABLE else chosen
        if recent and recent[1].facts.target == chosen:
            return self._build(recent[1].facts, recent[1].options)
        return self._build(Facts(chosen), self.options)

    # Variants

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        with forks.postponed(), self._lock, located(self.program.loc):
            return vars(self).setdefault("_dispatcher", Dispatcher(self.program, self.out_idx))

    @cached_property
    def _call(self) -> Call:
        return self._sanitize if self.always_sanitize else self._launch

    @cached_property
    def _launch(self) -> Call:
        dispatcher = self._dispatcher
        with forks.postponed(), self._lock, located(self.program.loc):
            return dispatcher.caller(self.tune, self._prepare, self._recent)

    def variants(self, facts: Facts, options: Options) -> Iterator[Variant]:
        """One for each candidate, best first. Each is lowered when it is reached."""
        return (self._variant(facts, candidate) for candidate in select.candidates(options, facts, self.program))

    def _variant(self, facts: Facts, candidate: select.Candidate) -> Variant:
        if (facts, candidate) not in self._variants:
            with forks.postponed():
                self._variants.setdefault((facts, candidate), Variant(self.program, self.out_idx, facts, candidate))
        return self._variants[facts, candidate]

    def _tiled(self, facts: Facts, options: Options) -> Variant:
        """The tile back end's, which alone the interpreter can run."""
        return self._variant(facts, select.tile_candidates(options)[0])

    def variant_for(self, facts: Facts, options: Options) -> Variant:
        return next(self.variants(facts, options))

    def _build(self, facts: Facts, options: Options) -> Build:
        if (facts, options) not in self._builds:
            self._builds[facts, options] = self._shipped(facts, options) or self.build_for(facts, options)
        return self._builds[facts, options]

    def build_for(self, facts: Facts, options: Options) -> Build:
        """The code for exactly these facts."""
        with forks.postponed():
            built = build(self.variants(facts, options))
        self._builds[facts, built.variant.options] = built
        return built

    def foreseen(self, target: Target) -> list[Facts]:
        """The calls that `tl2triton build` provides for."""
        return shipping.foreseen(self._dispatcher, target)

    def _shipped(self, facts: Facts, options: Options) -> Build | None:
        """Where the cache is all there is and lacks a call's own code, what was built ahead serves."""
        others = [(other, self.options) for other in shipping.stand_ins(self.program, facts)]
        for choice in dict.fromkeys([(facts, options), *others]) if others else ():
            # `build` goes on after a variant that does not compile, and this call may not need what that one lacked.
            with suppress(CacheMiss if choice == (facts, options) else CompileError), compiles.only_looking():
                built = self.build_for(*choice)
                if choice != (facts, options):
                    wanted, used = (f"{kind_of_call(x)}, on {x.target.multiprocessors}" for x in (facts, choice[0]))
                    told = "fallback: the cache lacks the best code of %s for this call (%s multiprocessors)"
                    logger.warning(f"{told}; it runs the planner's for another (%s)", self.__name__, wanted, used)
                return built
        return None

    def _facts(self, situation: Situation) -> Facts:
        on_cpu = situation.device.type == "cpu"
        target = self._target or PORTABLE if on_cpu else hardware.current_target(situation.device)
        facts = self._dispatcher.facts(target, situation.guards)
        known = {facts for _, facts, _ in self._ready if facts.target == target}
        if facts in known or len(known) < MAX_VARIANTS or not any(situation.guards):
            return facts
        logger.info("fallback: %s has %d variants; a new call gets the general one", self.__name__, len(known))
        return self._dispatcher.general_facts(target)

    def _prepare(self, device: torch.device, arguments: list[Any]) -> Ready:
        dispatcher = self._dispatcher
        with forks.postponed(), self._lock:
            situation, _ = dispatcher.bind(device, arguments)
            facts = self._facts(situation)
            options = self._tuned(situation, facts, arguments) if self.tune else self.options
            key = device, facts, options
            if key not in self._ready:
                self._ready[key] = self._load(*key)
            return self._ready[key]

    def _load(self, device: torch.device, facts: Facts, options: Options) -> Ready:
        chosen: dict[Any, Any]
        kernels = self.program.kernels
        if device.type == "cpu" and any(map(needs_threads, kernels)) and not any(c_calls(x.body) for x in kernels):
            # Triton's interpreter runs blocks apart, and cannot join those of a cluster.
            return self._evaluate, self.variant_for(replace(facts, target=TARGETS["sm_90"]), options)
        if device.type == "cpu":
            variant = self._tiled(facts, options)
            chosen = {kernel: launchers.Interpreted(kernel, function) for kernel, function in variant.functions.items()}
        else:
            built = self._build(facts, options)
            variant = built.variant
            pairs = zip(variant.lowered.kernels, built.kernels, strict=True)
            chosen = {kernel: launchers.on_gpu(kernel, binary, device) for kernel, binary in pairs}
        return self._dispatcher.runner(variant.specialization, chosen, device), variant

    def _evaluate(self, *operands: Any) -> None:
        from tl2triton.reference.evaluator import evaluate_at

        evaluate_at(self.program, *self._dispatcher.meanings(operands))

    def _tuned(self, situation: Situation, facts: Facts, arguments: list[Any]) -> Options:
        device = situation.device
        names = (self.tuning_fingerprint, self.lasting_fingerprint)
        key, former = (tuning.plan_key(name, facts, situation.magnitudes, device) for name in names)
        if remembered := tuning.recall(key, former):
            return remembered.rounding_as(self.options)
        if not (tuning.can_measure(device) and tuning.Rehearsal.is_possible(self.program, self.written, arguments)):
            return self.options
        logger.info("cache miss for the plan of %s: none is for this call, its sizes and this GPU", self.__name__)
        if shipping.stand_ins(self.program, facts):
            logger.warning("fallback: %s takes the planner's plan, since tuning would compile others", self.__name__)
            return self.options
        rehearsal = tuning.Rehearsal(self.program, self.written, arguments)
        _, operands = self._dispatcher.bind(device, rehearsal.arguments)

        def time(options: Options) -> float:
            run, _ = self._load(device, facts, options)
            return tuning.milliseconds(partial(rehearsal.run, partial(run, *operands)), device)

        choices = select.worth_timing(self.program, facts, self.options)
        winner = tuning.fastest(choices, partial(self._build, facts), time)
        tuning.remember(key, winner.rounding_as(Options()))
        return winner


def _on_stream(stream: Any) -> AbstractContextManager[Any]:
    """Makes a stream, or its raw handle, the current one. With no GPU there is none to choose."""
    if not isinstance(stream, int | torch.cuda.Stream | None):
        raise TypeError(f"stream: expected a torch.cuda.Stream or its handle, got {type(stream).__name__}")
    if stream is None or not torch.cuda.is_available():
        return nullcontext()
    if isinstance(stream, int):
        stream = torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
    return torch.cuda.stream(stream)
