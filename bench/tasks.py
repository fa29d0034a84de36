"""What a worker process does. Each task returns a dict that JSON can hold."""

import dataclasses
import functools
import importlib
import platform
import time
import timeit

import torch
import triton
import triton.testing

from bench import cases
from bench.cases import OURS, PYTORCH, UPSTREAM

_PLANS = ("launch", "loop")
_inputs, _kernels, _expected = {}, {}, {}


@functools.cache
def _device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def _finish():
    if _device() == "cuda":
        torch.cuda.synchronize()


def _kernel(case):
    if case.kernel not in _kernels:
        _kernels[case.kernel] = cases.build(case)
    return _kernels[case.kernel]


def _arguments(case):
    if case.data not in _inputs:
        _inputs[case.data] = cases.inputs(case.row, _device())
    return _inputs[case.data]


@functools.cache
def _call(case):
    """The case as a function of no arguments."""
    if case.side == PYTORCH:
        return cases.peer(case.row, _arguments(case))
    return functools.partial(_kernel(case), *_arguments(case))


def _seconds(function, milliseconds=20):
    """The median time of a call on the GPU, with L2 emptied before each; on the CPU, the time of one call."""
    if _device() == "cpu":
        return timeit.timeit(function, number=1)
    time.sleep(2.5e-3 * milliseconds)  # a card that never rests lowers its clock
    return triton.testing.do_bench(function, warmup=milliseconds / 4, rep=milliseconds, return_mode="median") / 1e3


def machine():
    """The software and the card, with what it gives cuBLAS and a plain copy."""
    from tl2triton import __version__
    from tl2triton.hardware.device import current_target

    on_gpu = _device() == "cuda"
    size, elements = (8192, 1 << 28) if on_gpu else (64, 1 << 12)
    a, b = torch.randn(2, size, size, device=_device(), dtype=torch.float16)
    source, copy = torch.randn(2, elements, device=_device(), dtype=torch.float16)
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "arch": current_target().name,
        "versions": {
            "tl2triton": __version__,
            "triton": triton.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "cublas_tflops": 2 * size**3 / min(_seconds(lambda: a @ b) for _ in range(2)) / 1e12,
        "copy_tbps": 2 * source.nbytes / min(_seconds(lambda: copy.copy_(source)) for _ in range(2)) / 1e12,
    }


def version():
    return {"version": importlib.import_module("tilelang").__version__}


def warm(case):
    """Leaves the kernel in the caches on disk. Ours compiles for the tensors that it meets, so it is also run."""
    kernel = _kernel(case)
    if case.side == UPSTREAM:
        return {}
    kernel(*cases.inputs(case.row, _device()))
    _finish()
    torch.cuda.empty_cache()  # many workers share the card
    built = kernel.build()
    return {
        "instructions": sorted(built.instructions),
        "plans": [f"{note.subject}: {note.decision}" for note in built.variant.lowered.notes if note.kind in _PLANS],
        "resources": {"registers": built.registers, "spilled_bytes": built.spills, "shared_bytes": built.shared},
    }


def _allocated(statistic):
    return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]


def check(case):
    """Compares with the example's reference, and finds the memory that a call takes beside its results."""
    call, record = _call(case), {}
    if case.data not in _expected:
        _expected.clear()
        _expected[case.data] = cases.tensors(cases.reference(case.row, _arguments(case)))
        torch.cuda.empty_cache()
    if _device() == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = _allocated("current")
    results = cases.tensors(call())
    if _device() == "cuda":
        record["extra_bytes"] = max(0, _allocated("peak") - before - sum(result.nbytes for result in results))
    # PyTorch's operations give only the main result of some examples.
    expected = _expected[case.data][: len(results) if case.side == PYTORCH else None]
    try:
        return {**record, "relative_error": cases.compare(results, expected, case.row.tolerance)}
    finally:
        for result in results:  # the next kernel may be given this memory, and must not find the answer there
            result.detach().fill_(77)


def measure(case, milliseconds):
    return {"seconds": _seconds(_call(case), milliseconds)}


def host_time(case):
    """The host's time for a call, its outputs' allocation included. The GPU is idle at the start of each batch."""
    calls, batches = (200, 7) if _device() == "cuda" else (1, 1)
    return {"seconds": min(timeit.repeat(_call(case), setup=_finish, number=calls, repeat=batches)) / calls}


def first_call(case):
    """From the factory to the first result. Imports and the making of inputs are left out."""
    args = cases.inputs(case.row, _device())
    _finish()
    start = time.perf_counter()
    cases.build(case)(*args)
    _finish()
    return {"seconds": time.perf_counter() - start}


def candidates(case):
    """The planner's schedules for a case, each as the options in which it differs from the kernel's own."""
    from tl2triton.backends.tile import plan
    from tl2triton.hardware.device import current_target
    from tl2triton.passes.context import Facts

    assert case.side == OURS
    kernel = _kernel(case)
    own = dataclasses.asdict(kernel.options).items()
    found = plan.candidates(kernel.program, Facts(current_target()), kernel.options)
    return {"options": [dict(item for item in dataclasses.asdict(each).items() if item not in own) for each in found]}


def translation_time():
    return importlib.import_module("bench.translation").measure()
