"""What the tests share: the device, and a check of a program against the reference evaluator."""

import torch

from tl2triton import reference
from tl2triton.runtime.kernel import Kernel
from tl2triton.runtime.sanitize import call_triton, placed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def assert_same(actual, expected, rtol=None, atol=None, name="result"):
    """Integers must be equal. Floats have torch's tolerances for their type by default, and 8-bit ones none."""
    actual, expected = actual.cpu(), expected.cpu()
    if not actual.is_floating_point() or actual.dtype is torch.float4_e2m1fn_x2:
        actual, expected, rtol, atol = *(_as_integers(tensor) for tensor in (actual, expected)), 0, 0
    elif actual.element_size() == 1:
        actual, expected, rtol, atol = actual.float(), expected.float(), rtol or 0, atol or 0
    elif (rtol is None) != (atol is None):
        rtol, atol = rtol or 0, atol or 0
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True, msg=f"{name}: {{}}".format)


def _as_integers(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def check(prim_func, *args, rtol=None, atol=None, out_idx=None, pass_configs=None, compiles=True, **options):
    """Runs a program, compares every tensor with the reference evaluator's, and compiles it for sm_90.

    The arguments end up holding the results, wherever they live. With no GPU, the code for sm_90 is interpreted as
    well as the portable code, if it differs. Returns the kernel, with what its call returned as `.result`.
    """
    if isinstance(prim_func, Kernel):
        out_idx, pass_configs, options = prim_func.out_idx, prim_func.pass_configs, options or prim_func.options
        prim_func = prim_func.prim_func
    kernel = Kernel(prim_func, out_idx, pass_configs=pass_configs, options=options)
    expected = kernel.arguments(*placed(args, "cpu"))
    for position in kernel.out_idx:
        expected[position] = placed([expected[position]], "cpu")[0]
    reference.evaluate(kernel.program, expected, triton_caller=call_triton)

    def run(runner):
        given = placed(args, DEVICE)
        result = runner(*given)
        outputs = dict(zip(kernel.out_idx, [result] if len(kernel.out_idx) == 1 else result or (), strict=True))
        inputs = iter(given)
        for position, (param, want) in enumerate(zip(kernel.program.params, expected, strict=True)):
            got = outputs[position] if position in outputs else next(inputs)
            if isinstance(want, torch.Tensor):
                assert_same(got, want, rtol, atol, param.name)
        return given, result

    given, kernel.result = run(kernel)
    if DEVICE == "cpu" and kernel.options.backend != "gluon":
        hopper = Kernel(prim_func, out_idx, pass_configs=pass_configs, options=options, target="sm_90")
        hopper.precompile(*placed(args, "cpu"))
        if _device_code(hopper) != _device_code(kernel):
            run(hopper)
        if compiles:
            hopper.build()
    for arg, changed in zip(args, given, strict=True):
        if isinstance(arg, torch.Tensor):
            arg.untyped_storage().copy_(changed.untyped_storage())
    return kernel


def _device_code(kernel):
    return [function.src for function in kernel.triton_kernels]
