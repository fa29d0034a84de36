"""Runs a fuzzed program, and raises unless tl2triton treats it rightly."""

import runpy
import tempfile
import warnings
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from triton.errors import TritonError

import tl2triton
from tests import ptx
from tests.fuzz import barriers
from tests.fuzz.expressions import STORED
from tests.support import DEVICE
from tl2triton.errors import CompileError, SanitizerError
from tl2triton.hardware.target import PORTABLE
from tl2triton.ir import build, sizes
from tl2triton.ir.expr import Var
from tl2triton.lir.nodes import ScratchArg
from tl2triton.passes.serialize import sequence
from tl2triton.reference import scalars
from tl2triton.reference.sanitizer import Sanitizer

VERDICTS = ("right", "right, in Gluon", "refused", "undefined")
RUNNERS = ("ptx", "interpreter", "gpu")
RUNNER = "gpu" if DEVICE == "cuda" else "ptx"
MAX_STEPS = 20_000
MAX_ELEMENTS = 1 << 22
SMALL = 2
"""The bound on the values of a tensor whose name starts with `Small`."""
PLACES = {"TwoOfFour": (4, 8, 9, 12, 13, 14), "OneOfTwo": (4, 14)}
"""The codes in a sparse operand's metadata, by the start of the tensor's name."""


class Undefined(Exception):
    """The program has no one right result, or is too large to find it."""


class Impatient(Sanitizer):
    steps = 0

    def begin(self, stmt, lanes):
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise Undefined("it runs too long")
        super().begin(stmt, lanes)


def load(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fuzzed.py")
        path.write_text(source)
        module = runpy.run_path(str(path))
    return module["fuzzed"], module["OPTIONS"]


def arguments(program, device="cpu"):
    """Arguments that depend only on the parameters, so that a program's source is all it takes to repeat a failure."""
    known = {size: {"m": 19, "n": 80}.get(size.name, 5) for size in program.sizes}
    return [2 if isinstance(param, Var) else _tensor(param, known, device) for param in program.params]


def _tensor(param, known, device):
    shape, strides = ([sizes.evaluate(x, known) for x in part] for part in (param.shape, build.strides_of(param)))
    count = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
    if not 0 < count <= MAX_ELEMENTS:
        raise Undefined("a tensor is too large")
    seed = zlib.crc32(param.name.encode())
    is_placed = param.name.startswith(("Small", "Packed", *PLACES))
    offset = int(param.name.endswith("_offset") if is_placed else seed % 8 == 0)
    numbers = _numbers(param, offset + count, torch.Generator().manual_seed(seed))
    return numbers.to(getattr(torch, param.dtype.name)).to(device).as_strided(shape, strides, offset)


def _numbers(param, count, generator):
    for stem, codes in PLACES.items():
        if param.name.startswith(stem):
            picks = torch.randint(len(codes), (count, param.dtype.bits // 4), generator=generator)
            return (torch.tensor(codes)[picks] << torch.arange(0, param.dtype.bits, 4)).sum(1)
    most = SMALL if param.name.startswith("Small") else STORED
    return torch.randint(0 if param.dtype.lowest == 0 else -most, most + 1, (count,), generator=generator)


def expected(program):
    args = arguments(program)
    try:
        Impatient(program).run(args)
    except SanitizerError as error:
        raise Undefined(str(error)) from error
    return args


def _compiled(function, options, runner):
    return tl2triton.compile(function, **options | ({"target": None} if runner == "gpu" else {}))


def _lanes(kernel):
    """The hardware threads of a kernel with scratch that is planned for a device."""
    planned = kernel.lowered().kernels[0]
    has_scratch = any(isinstance(argument, ScratchArg) for argument in planned.args)
    return planned.num_warps * kernel.target.warp_size if has_scratch and kernel.target is not PORTABLE else None


def compare(kernel, want, tolerance, runner):
    if runner != "ptx":
        with barriers.watched(_lanes(kernel)):
            _call(kernel, want, tolerance, "cuda" if runner == "gpu" else "cpu")
        return
    # With a warp running ahead, a missing barrier between accesses to global memory changes the result.
    with ptx.executing() as session:
        for session.ahead in ("first", "last"):
            _call(kernel, want, tolerance, "cpu")


def _call(kernel, want, tolerance, device):
    got = arguments(kernel.program, device)
    kernel(*got)
    for param, actual, wanted in zip(kernel.program.params, got, want, strict=True):
        if isinstance(actual, torch.Tensor):
            exact = tolerance == 0 and actual.dtype is torch.int64
            torch.testing.assert_close(
                actual.cpu() if exact else actual.cpu().double(),
                wanted if exact else wanted.double(),
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda text, name=param.name: f"wrong result\n{name}: {text}",
            )


def _reject_undefined_arithmetic(program):
    """Raises Undefined if a conversion, a shift, a division or a signed result is out of its range."""
    convert, apply = scalars.convert, scalars.apply

    def require(holds):
        if not np.all(holds):
            raise Undefined("arithmetic is out of range")

    def checked_convert(x, dtype):
        if dtype.is_integer and (wide := scalars.widened(x)).dtype.kind == "f":
            require((wide > dtype.lowest - 1.0) & (wide < dtype.highest + 1.0))
        return convert(x, dtype)

    def checked_apply(name, dtype, *operands):
        if name in ("shl", "shr"):
            require((operands[1] >= 0) & (operands[1] < dtype.bits))
        elif dtype.is_integer and name.endswith(("div", "mod")):
            require(operands[1] != 0)
        elif dtype.name in ("int32", "int64") and name in ("add", "sub", "mul"):
            require(abs(scalars.OPERATIONS[name](*(x.astype(float) for x in operands))) <= dtype.highest)
        return apply(name, dtype, *operands)

    with mock.patch.multiple(scalars, convert=checked_convert, apply=checked_apply):
        expected(program)


def judge_valid(source, compiles=False, runner=RUNNER):
    """The sanitizer finds nothing, nothing warns, and the generated code gives exactly the evaluator's result.

    Roles that were put in a proved order are tried again, switched at run time.
    """
    function, options = load(source)
    want, prove_order, orders = expected(function.program), sequence.prove_order, []

    def noting(*args):
        orders.append(prove_order(*args))
        return orders[-1]

    def judge(prove):
        with warnings.catch_warnings(), mock.patch.object(sequence, "prove_order", prove):
            warnings.filterwarnings("error", category=RuntimeWarning, module="tl2triton")
            kernel = _compiled(function, options, runner)
            compare(kernel, want, 0, runner)
            if compiles:
                kernel.build()
        return any(lowered.backend == "gluon" for lowered in kernel.lowered().kernels)

    in_gluon = judge(noting)
    if any(order is not None for order in orders):
        judge(lambda *_: None)
    return "right, in Gluon" if in_gluon else "right"


def judge_damaged(source, compiles=False, runner=RUNNER):
    """The program is refused at a line of its own, or is right, or at least compiles where it has no right result."""
    try:
        function, options = load(source)
        kernel = _compiled(function, options, runner)
        kernel.get_kernel_source()
        if compiles:
            kernel.build()
        # Damage can make a value fractional, and so make the order of a sum matter.
        want = expected(function.program)
        try:
            compare(kernel, want, 1e-2, runner)
        except AssertionError:
            _reject_undefined_arithmetic(function.program)
            raise
    except CompileError as error:
        assert error.loc and error.loc.file.endswith("fuzzed.py"), f"an error has no location in the program\n{error}"
        assert not isinstance(error.__cause__, TritonError), f"an error comes from inside Triton\n{error}"
        return "refused"
    except Undefined:
        return "undefined"
    return "right"
