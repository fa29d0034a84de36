"""Models saved by torch.export and AOTInductor."""

import io

import pytest
import torch
import triton

import tl2triton
import tl2triton.language as T
from tests.cache.released.programs import with_triton
from tests.processes import python
from tests.pytorch.programs import ADD_INTO, FIRST_OF_EACH, WEIGH
from tests.pytorch.test_operators import accumulate, add_eagerly, adder, move, scale
from tests.runtime_programs import echo, numbers
from tests.support import DEVICE
from tl2triton.pytorch import operators, saved


class Model(torch.nn.Module):
    """Every way of calling a kernel."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(8.0, device=DEVICE))
        self.own = tl2triton.compile(with_triton, -1)

    def forward(self, x):
        total = WEIGH(x, self.weight, factor=2.0, negate=True, dtype="float32").detach() + 1
        accumulate(total, scale(x, 0.5), x.shape[0])
        old, pairs = move(total, None)
        accumulate(total, old, 3)
        firsts = FIRST_OF_EACH(old.flatten(), step=3)
        ADD_INTO(firsts, firsts * 2)
        return add_eagerly(adder(3, 2)(old[:3]), step=4), pairs, total, firsts, self.own(old[:4].flatten())


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(strict):
    shapes = ({0: torch.export.Dim.DYNAMIC(min=5)},)
    return torch.export.export(Model(), (numbers(6, 8),), strict=strict, dynamic_shapes=shapes)


def test_a_saved_graph_holds_its_kernels():
    file, x = io.BytesIO(), numbers(7, 8)
    torch.export.save(exported(strict=False), file)
    saved._LOADED.clear()
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    own = {node.target.name() for node in loaded.graph.nodes if str(node.target).startswith("tl2triton.")}
    assert own and all(name.startswith("tl2triton::saved_") for name in own)
    torch.testing.assert_close(loaded.module()(x), Model()(x))


def test_kernels_of_scalars_alone_are_exported():
    whole, flag, real = (tl2triton.compile(echo(dtype), -1) for dtype in ("int32", "bool", "float32"))
    graph = torch.export.export(Calling(lambda x: x + whole(5) + flag(True) + real(2)), (numbers(1),), strict=False)
    assert graph.module()(torch.ones(1, device=DEVICE)).item() == 9


def test_a_graph_that_names_a_kernels_own_operator_loads():
    """As those of release 0.1.0 do."""
    operator, file, x = operators.operator_of(scale), io.BytesIO(), numbers(3, 8)
    torch.export.save(torch.export.export(Calling(lambda x: operator(x, 2.0)), (x,), strict=False), file)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), 2 * x * x)


def test_a_kernel_that_no_graph_can_hold_says_what_to_do():
    @triton.jit
    def local(x):
        return x + 1

    @tl2triton.kernel(out_idx=1)
    def calling(X: T.Tensor((8,), "float32"), Y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Y[i] = T.call_triton(local, X[i])

    with pytest.raises(TypeError, match="local is not at the top level of its module.*register_op"):
        torch.export.export(Calling(calling), (numbers(8),), strict=False)


@pytest.mark.parametrize("function", [add_eagerly, lambda x: adder(x.shape[0], 1)(x)], ids=["eager", "factory"])
def test_a_dynamic_size_that_a_call_fixes_is_reported(function):
    x, shapes = numbers(6, 8), ({0: torch.export.Dim.AUTO},)
    with pytest.warns(UserWarning, match="is built for one value of a dynamic size.*register_op"):
        graph = torch.export.export(Calling(function), (x,), strict=False, dynamic_shapes=shapes)
    assert torch.equal(graph.module()(x), x + 1)


def test_a_later_format_is_refused():
    with pytest.raises(RuntimeError, match="exported by a later tl2triton"):
        torch.ops.tl2triton.saved_kernel_1("later", "v2:", "r", [numbers(8)], [], [], "")


LOAD = """
import torch, tests.pytorch.programs
x, expected = torch.load("call.pt")
load = torch._inductor.aoti_load_package if {compiled} else lambda path: torch.export.load(path).module()
torch.testing.assert_close(tuple(load("model.pt2")(x)), expected)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("strict", "compiled"), [(True, False), (False, False), (False, True)])
def test_a_saved_model_runs_in_a_process_that_has_traced_nothing(tmp_path, strict, compiled):
    graph, path, x = exported(strict), str(tmp_path / "model.pt2"), numbers(7, 8)
    torch._inductor.aoti_compile_and_package(graph, package_path=path) if compiled else torch.export.save(graph, path)
    torch.save((x, Model()(x)), tmp_path / "call.pt")
    done = python("-c", LOAD.format(compiled=compiled), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
