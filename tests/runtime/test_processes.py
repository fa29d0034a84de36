"""What a long-lived process needs: kernels that are freed, and forks that work."""

import gc
import linecache
import weakref

import torch

from tests.processes import python
from tests.runtime_programs import numbers, scale
from tl2triton.pytorch import handles
from tl2triton.runtime.kernel import Kernel


def test_a_dropped_kernel_takes_its_module_with_it():
    kernel, twin = (Kernel(scale(77), -1) for _ in range(2))
    x = numbers(16)
    assert torch.equal(kernel(x), twin(x))
    function, handle = weakref.ref(kernel.triton_kernel), kernel.handle
    path = kernel.triton_kernel.fn.__code__.co_filename
    del kernel
    gc.collect()
    assert function() is None and handle not in handles._OWNERS and path in linecache.cache
    function = weakref.ref(twin.triton_kernel)
    statement = weakref.ref(twin.program.kernels[0].body[0])
    del twin
    gc.collect()
    assert function() is None and path not in linecache.cache and statement() is None


FORKS = """
import os, signal, threading, time, torch
import tl2triton
from tests.runtime_programs import scale
from tl2triton.interpreter import triton as interpreter
from tl2triton.runtime import variant

make, x, inside = tl2triton.jit(lambda factor: scale(factor), out_idx=-1), torch.ones(8), threading.Event()
make(2)(x)

def slowly(step):
    def slow(*args):
        result = step(*args)
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            time.sleep(0.1)
        return result
    return slow

steps = [(tl2triton.runtime.jit.Front, "made"), (variant.module, "generate"), (interpreter, "_as_python")]
for factor, (owner, name) in enumerate(steps, 3):
    step = getattr(owner, name)
    setattr(owner, name, slowly(step))
    inside.clear()
    thread = threading.Thread(target=lambda: make(factor)(x))
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(make(factor)(x).tolist() != [factor] * 8 or make(9)(x).tolist() != [9] * 8)
    print(os.waitpid(child, 0)[1])
    thread.join()
    setattr(owner, name, step)
"""


def test_a_child_forked_while_another_thread_builds_or_interprets_can_call():
    done = python("-c", FORKS, CUDA_VISIBLE_DEVICES="")
    assert done.stdout.split() == ["0"] * 3, done.stderr
