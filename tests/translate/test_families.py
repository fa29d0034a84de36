"""`--dynamic`, `--config` and autotuning: one kernel for a family of calls, which refuses all others."""

import pytest
import torch

from tests.support import DEVICE
from tests.translate.sources import COUNT, MATMUL, SCALE, ramp


def operands(m, n, k):
    a, b = (torch.randint(-3, 4, shape, device=DEVICE).half() for shape in ((m, k), (k, n)))
    return a, b, a.float() @ b.float()


def test_dynamic_sizes_and_tuned_tiles_share_one_body(translated, launches):
    configs = ["--config", "block_M=32,block_N=32,num_stages=2", "--config", "'block_M=16, block_N=64, num_stages=1'"]
    made = translated(MATMUL, "--dynamic", "M", "--dynamic", "K", "-D", "N=128", *configs)
    assert made.text.count("@triton.jit") == 1 and made.text.count("tl.dot") == 1 and "triton.autotune" in made.text
    assert "tl.arange(0, block_M)" in made.text and "tl.arange(0, block_N)" in made.text
    a, b, c = operands(37, 128, 40)
    for given in ({}, {"block_M": 16}, {"block_M": 32, "block_N": 32, "num_stages": 2}):
        assert torch.equal(made.matmul(a, b, **given), c)
    assert [(x["block_M"], x["block_N"], x["num_stages"]) for x in launches[-2:]] == [(16, 64, 1), (32, 32, 1)]
    for given in ({"block_M": 64}, {"block_M": 16, "block_N": 32}):
        with pytest.raises(ValueError, match="not translated for block_M="):
            made.matmul(a, b, **given)
    with pytest.raises(Exception, match="only these values were checked"):
        made.matmul_kernel[1,](a, b, c, 37, 40, N=128, block_K=16, block_M=16, block_N=32, num_stages_=1)


def test_what_changes_results_is_never_tuned(translated):
    configs = ["factor=3,negate=true,block=16", "factor=2,negate=false,block=16", "factor=2,negate=false,block=64"]
    made, x = translated(SCALE, "--dynamic", "n", *(f"--config={config}" for config in configs)), ramp(70)
    assert made.text.count("@triton.jit") == 1 and "if negate:" in made.text
    assert torch.equal(made.scale(x), x * 2) and torch.equal(made.scale(x, factor=3.0, negate=True), x * -3)
    assert torch.equal(made.scale(x, block=64), x * 2)
    refused = {"factor=4": {"factor": 4}, "factor, negate": {"negate": True}}
    for words, given in {**refused, "block=64": {"factor": 3, "negate": True, "block": 64}}.items():
        with pytest.raises(ValueError, match=words):
            made.scale(x, **given)


def test_a_size_among_the_configs_is_read_from_the_tensors(translated):
    made = translated(SCALE, "--config", "n=64,dtype=float32", "--config", "n=50,dtype=T.float16")
    x = ramp(64)
    assert torch.equal(made.scale(x), x * 2) and "autotune" not in made.text
    assert torch.equal(made.scale(x[:50].half(), dtype="float16"), x[:50].half() * 2)
    with pytest.raises(ValueError, match="n=63"):
        made.scale(x[:63])


def test_the_sources_autotune_list_is_used_and_trials_are_undone(translated):
    source = "@tilelang.autotune(configs=lambda n: [dict(block=b) for b in (16, 0, 64)])" + COUNT
    made, x, total = translated(source, "--dynamic", "n"), ramp(100), ramp(100)
    made.count(x, total)
    assert torch.equal(total, 2 * x) and "skips {'block': 0}" in made.told
    assert [config.kwargs for config in made.COUNT_CONFIGS] == [{"block": 16}, {"block": 64}]
    assert made.count_autotuned.restore_value == ["Total"]


def test_tiles_that_shape_a_workspace_are_keywords_but_not_tuned(translated):
    source = """
    @tilelang.jit(out_idx=[-1])
    def total(block=8):
        @T.prim_func
        def main(X: T.Tensor((32,), "float32"), Y: T.Tensor((1,), "float32")):
            Parts = T.alloc_global((32 // block,), "float32")
            with T.Kernel(32 // block, threads=32) as b:
                tile, part = T.alloc_fragment((block,), "float32"), T.alloc_fragment((1,), "float32")
                T.copy(X[b * block], tile)
                T.reduce_sum(tile, part)
                Parts[b] = part[0]
            with T.Kernel(1, threads=32):
                parts, whole = T.alloc_fragment((32 // block,), "float32"), T.alloc_fragment((1,), "float32")
                T.copy(Parts, parts)
                T.reduce_sum(parts, whole)
                Y[0] = whole[0]
        return main
    """
    made, x = translated(source, "--config", "block=16", "--config", "block=8"), ramp(32)
    assert made.total(x).item() == made.total(x, block=16).item() == x.sum().item()
    assert "does not autotune block" in made.told and "def total_parts_kernel" in made.text


def test_an_eager_style_function_with_a_dynamic_const(translated):
    source = """
    @tilelang.jit
    def shift(X, step: int = 1):
        n, width = T.const("n, width")
        X: T.Tensor((n, width), "float32")
        Y = T.empty((n, width), "float32")
        rows = 4
        with T.Kernel(T.ceildiv(n, rows)) as b:
            for i, j in T.Parallel(rows, width):
                Y[b * rows + i, j] = X[b * rows + i, j] + step
        return Y
    """
    made, x = translated(source, "--dynamic", "n", "-D", "width=8", "--config", "step=5"), ramp(7, 8)
    assert torch.equal(made.shift(x), x + 5) and "rows: tl.constexpr" in made.text


@pytest.mark.parametrize(
    ("lines", "example", "good", "bad"),
    [
        ("assert n % 8 == 0", (), 24, 20),
        ("if n % 8:\n        raise ValueError('ragged')", (), 24, 20),
        ("factor = 2 if n != 20 else 7", ("-D", "n=64"), 21, 20),
        ("factor = T.min(n * n * n * n * n * n, 2)", (), 24, 40),
        ("factor = 32 / n", (), 16, None),
        ("block = min(n, 16)", ("-D", "n=64"), 40, 8),
    ],
)
def test_what_a_factory_asks_of_a_dynamic_size_is_checked_at_each_call(translated, lines, example, good, bad):
    made = translated(SCALE.replace("    @T.prim_func", f"    {lines}\n    @T.prim_func"), "--dynamic", "n", *example)
    assert torch.equal(made.scale(ramp(good)), ramp(good) * 2)
    for size in filter(None, [bad]):
        with pytest.raises(ValueError, match=f"got n = {size}"):
            made.scale(ramp(size))


@pytest.mark.parametrize(
    ("line", "flags", "status", "message"),
    [
        ("factor = 7 if n == 20 else 2", "--dynamic n", 1, "depends on whether `n == 20`"),
        ("factor = {8: 3}.get(n, 2)", "--dynamic n -D n=8", 1, "Python needs `n`"),
        ("try:\n        factor = float(n)\n    except Exception:\n        pass", "--dynamic n", 1, "Python needs `n`"),
        ("factor, dtype = 1.0 / n, 'float64'", "--dynamic n", 1, "would have 32 bits"),
        ("", "-D n=8 --config \"factor=float('nan')\"", 1, "cannot be nan"),
        ("block = n", "--dynamic n", 1, "cannot be --dynamic"),
        ("", "--dynamic factor -D n=8", 1, "factor"),
        ("", "--dynamic m -D n=8", 2, "takes no value named m"),
        ("", "--dynamic n --config n=8", 2, "both --dynamic and --config"),
        ("", "--config n=8 --config block=8", 2, "needs -D n="),
        ("", "-D n=8 --config block=8,negate", 2, "block=8,negate: expected an integer"),
        ("", "--config n=8,n=9", 2, "gives a name twice"),
        ("", "--config 8", 2, "expected --config name=value"),
        ("", "-D n=8 --config block=big", 2, "--config block=big: expected an integer"),
    ],
)
def test_a_mistake_is_named(translated, line, flags, status, message):
    source = SCALE.replace("    @T.prim_func", f"    {line}\n    @T.prim_func")
    assert message in translated(source, flags, status=status)


def test_a_portable_pipeline_has_the_stages_that_fit_its_gpu(translated, monkeypatch):
    flags = "-D M=128 -D N=128 -D K=1024 --config block_M=128,block_N=128,block_K=128,num_stages=3"
    made = translated(MATMUL, flags)
    for shared, stages in ((232448, 3), (166912, 2), (101376, 1)):
        gpu = type("Properties", (), {"shared_memory_per_block_optin": shared})
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device, gpu=gpu: gpu)
        assert made._fitting_stages(torch.device("cuda"), 65536, 1024, 3) == stages
    assert "(block_M + block_N) * block_K * 2, 1024, num_stages=num_stages)" in made.text


OPTIONS = """
@tilelang.jit
def shifted(n, center=0, clamp=False, limit=1, floor=0.0, count=False, block=8):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32"), Count: T.Tensor((1,), "int32")):
        with T.Kernel(T.ceildiv(n, block), threads=32) as b:
            x, top = T.alloc_fragment((block,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[b * block], x)
            if center:
                T.reduce_max(x, top)
                for i in T.Parallel(block):
                    x[i] -= top[0]
            for i in T.Parallel(block):
                Y[b * block + i] = T.max(T.min(x[i], limit) if clamp else x[i], floor)
            if count:
                T.atomic_add(Count[0], X[0])

    return main
"""


@pytest.mark.parametrize(
    "configs", [("center=0", "center=1"), ("clamp=false,limit=1", "clamp=true,limit=1", "clamp=true,limit=2")]
)
def test_an_integer_that_is_a_flag_or_hides_behind_one_is_not_tuned(translated, configs):
    assert "autotune" not in translated(OPTIONS, "-D n=16", *(f"--config={config}" for config in configs)).text


def test_flags_multiply_the_sources_list_and_each_restores_its_own_tensors(translated):
    source = "@tilelang.autotune(configs=[dict(block=8), dict(block=16)])" + OPTIONS
    made = translated(source, "-D n=16 --config count=false,floor=0.0 --config count=true,floor=-inf")
    x, y, count = ramp(16), ramp(16), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    made.shifted(x, y, None)
    assert torch.equal(y, x.clamp(min=0))
    made.shifted(x, y, count, count=True, floor=float("-inf"), block=16)
    assert torch.equal(y, x) and count.item() != 0
    assert [x.restore_value for x in (made.shifted_autotuned, made.shifted_autotuned_2)] == [["Y"], ["Y", "Count"]]


def test_a_flag_of_the_launcher_that_only_some_configurations_need(translated):
    source = MATMUL.replace("num_stages=2):", "num_stages=3, big=False):\n    block_K = 512 if big else 16")
    made = translated(
        source.replace("(out_idx=[-1])", ""), "-D M=32 -D N=32 -D K=2048 --config big=true --config big=false"
    )
    a, b, c = operands(32, 32, 2048)
    for big in (False, True):
        made.matmul(a, b, result := torch.empty_like(c), big=big)
        assert torch.equal(result, c)


def test_configurations_with_other_parameters_are_refused(translated):
    source = SCALE.replace("    return main", "    return tilelang.compile(main, [1] if negate else [])")
    told = translated(
        source.replace("@tilelang.jit(out_idx=[-1])", ""),
        "-D n=8 --config negate=true --config negate=false",
        target="k.py:scale",
        status=1,
    )
    assert "other parameters or outputs" in told


@pytest.mark.parametrize("configs", ["[dict(n=8), dict(n=16)]", "lambda: 1 / 0"])
def test_a_plain_call_of_an_autotuned_function_keeps_the_sources_tensors(translated, configs):
    made = translated(f"@tilelang.autotune(configs={configs})" + SCALE.replace("(n, factor", "(n=4, factor"))
    assert torch.equal(made.scale(ramp(4)), ramp(4) * 2)


def test_a_gluon_module_imports_what_its_launcher_uses(translated):
    made = translated(SCALE, "--dynamic n --arch sm_90 --backend gluon")
    assert "triton.cdiv" in made.text and made.triton.cdiv(3, 2) == 2
