"""One process of the runner: runs test functions under pytest, one at a time, and keeps what they built."""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import faulthandler
import gc
import os
import pickle
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest
import torch

from bench.conformance import dry, evidence, loading, timing, translations
from bench.conformance.judge import Judge, Verdict, gpu_fault
from bench.conformance.results import Result
from bench.conformance.text import set_aside
from tl2triton.cache import store
from tl2triton.cli.run import Session
from tl2triton.compat import cpu
from tl2triton.ir import expr, printer
from tl2triton.runtime.kernel import OBSERVERS, Kernel

_PYTEST = "-q --tb=no --no-header -p no:cacheprovider -p no:faulthandler -p no:unraisableexception -p no:junitxml"
_CHECKOUT = str(Path(__file__).resolve().parents[2])
_MOST_KEPT = 40
SHOW_STACK = signal.SIGURG
"""Not SIGUSR1 or SIGUSR2, which LLVM takes over at the first compile."""


@dataclass(frozen=True)
class Settings:
    roots: Mapping[str, str]
    """The folder of each suite."""
    stage: str = "run"
    out: Path | None = None
    keep_all: bool = False
    upstream: Path | None = None
    """The folder of upstream's package, if the tests are to run on that."""
    skip_text: bool = False
    translate: bool = False


def _home(module: Any) -> str:
    """A module's file, or a namespace package's folder."""
    names = getattr(module, "__dict__", {})
    with contextlib.suppress(Exception):
        return str(names.get("__file__") or next(iter(names.get("__path__", ())), ""))
    return ""


@contextlib.contextmanager
def isolated(root: str) -> Iterator[None]:
    """Undoes what a test did to the process, so that no result depends on the tests that ran before it."""
    path, environment, loaded = list(sys.path), dict(os.environ), set(sys.modules)
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    switches = [(matmul, f"allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")]
    flags = [(owner, name, getattr(owner, name)) for owner, name in [*switches, (cudnn, "allow_tf32")]]
    os.chdir(root)
    sys.path[:] = [root, *(folder for folder in path if folder != _CHECKOUT)]  # Both have `tests` and `examples`.
    try:
        yield
    finally:
        homes = {name: _home(sys.modules[name]) for name in sys.modules.keys() - loaded}
        for name, home in homes.items():  # Folders of a suite reuse module names.
            if home.startswith(root + os.sep) and "site-packages" not in home:
                del sys.modules[name]
        sys.path[:] = path
        os.environ.clear()
        os.environ.update(environment)
        store.enable()
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)
        if torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(False)
        with contextlib.suppress(RuntimeError):  # PyTorch objects where a test mixed its two ways to set these.
            torch.set_float32_matmul_precision("highest")
            for owner, name, value in flags:
                setattr(owner, name, value)


def keep(folder: Path, kernels: Sequence[Kernel], stage: str) -> None:
    """Writes each kernel's tile IR, as text and pickled with its options, and its Triton source where it has any."""
    for kind in expr.Expr.__subclasses__():  # Rebuilt through their constructors, which intern them.
        copyreg.pickle(kind, lambda node: (type(node), tuple(vars(node)[f.name] for f in dataclasses.fields(node))))
    distinct = {printer.show(kernel.program): kernel for kernel in kernels}
    for number, (text, kernel) in enumerate(list(distinct.items())[-_MOST_KEPT:]):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(text)
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):  # It holds a user's function.
            saved = {"program": kernel.program, "out_idx": kernel.out_idx, "pass_configs": dict(kernel.pass_configs)}
            (folder / f"{number}.pickle").write_bytes(pickle.dumps(saved))
        if stage not in ("build", "reference"):
            with contextlib.suppress(Exception):  # The test's result already has the error.
                source = kernel.get_kernel_source(target=None if stage in ("run", "time") else cpu.TARGET)
                (folder / f"{number}.py").write_text(source)


def run_test(task: Result, kernels: list[Kernel], settings: Settings) -> Result:
    judge, start = Judge(last_only=settings.stage == "time"), time.monotonic()
    with isolated(settings.roots[task.suite]):
        status = pytest.main([*_PYTEST.split(), task.test], plugins=[judge])
    verdict = judge.worst() or Verdict("crashed", f"pytest ran nothing and ended with {status!r}")
    if settings.skip_text and (lack := evidence.lacking()) and verdict.outcome == "passed":
        verdict = Verdict("skipped", f"without its checks of generated text, it {lack}")
    result = Result(task.suite, task.test, *verdict, kernels=len(kernels), fatal=gpu_fault() is not None)
    result.cases = {name: case.outcome for name, case in judge.cases.items()}
    if settings.out and (settings.keep_all or result.outcome != "passed"):
        keep(settings.out / task.slug, kernels, settings.stage)
    kernels.clear()
    if torch.cuda.is_initialized() and not result.fatal and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()
    result.seconds = round(time.monotonic() - start, 2)
    return result


def time_test(task: Result, kernels: list[Kernel], settings: Settings) -> Result:
    """Each timed test has a process of its own, and the same seed on both compilers."""
    calls = timing.watch(settings.out.parent / "lock", upstream=bool(settings.upstream))
    torch.manual_seed(0)
    return dataclasses.replace(run_test(task, kernels, settings), calls=calls, fatal=True)


def prepare(settings: Settings) -> list[Kernel]:
    """Sets the process up for its stage. Returns the list that every kernel made is added to."""
    if not settings.upstream:
        Session(cpu=not torch.cuda.is_available()).start()
    else:
        sys.path.insert(0, str(settings.upstream))
        if not torch.cuda.is_available():
            cpu.activate()
    if cpu.is_active():
        dry.disguise_devices()
    kernels: list[Kernel] = []
    OBSERVERS.append(kernels.append)
    if settings.skip_text:
        loading.rewrite(set_aside, prefix="test_")
    if settings.stage not in ("run", "time"):
        dry.activate(settings.stage)
    if settings.translate:
        translations.watch(settings.out / "translations", settings.stage)
    if settings.skip_text:  # After the dry stages have replaced the call.
        evidence.watch(upstream=bool(settings.upstream))
    return kernels


def serve(pipe: Connection, log: int, settings: Settings) -> None:
    os.setpgrp()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(SHOW_STACK, log)
    kernels, parent = prepare(settings), os.getppid()
    run = time_test if settings.stage == "time" else run_test
    while os.getppid() == parent:
        if pipe.poll(1):
            pipe.send(run(pipe.recv(), kernels, settings))
