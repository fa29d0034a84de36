"""No compile flag, pass config or target is dropped in silence."""

import linecache
import pickle
from dataclasses import replace

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE
from tl2triton.compat.pass_config import PassConfigKey
from tl2triton.passes.context import Options

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def each(function, count=4):
    @T.prim_func
    def main(X: T.Tensor((2, count), "float32"), Y: T.Tensor((count,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(count):
                Y[i] = function(X[0, i], X[1, i])

    return main


ADD = each(lambda a, b: a + b)


def ignored(kernel):
    return [note.subject for note in kernel.lowered().notes if note.decision == "ignored"]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--fmad=false", {"fp_fusion": False}),
        (["-fmad", "false"], {"fp_fusion": False}),
        ("-Xptxas -v,--fmad=false", {"fp_fusion": False}),
        ("-ffp-contract=off", {"fp_fusion": False}),
        ("--fmad=false --fmad=true", {}),
        ("--ftz=true", {"flush_subnormals": True}),
        ("-O3 --use_fast_math", {"fast_math": True}),
        ("--use_fast_math --ftz=true --fmad=false", {"fast_math": True, "fp_fusion": False}),
        ("--prec-div=true --use_fast_math", {}),
        ("--use_fast_math --ftz=false", {}),
    ],
    ids=str,
)
def test_a_flag_that_changes_results_is_obeyed_wherever_it_is_given(flags, options):
    kernels = [
        tl2triton.compile(ADD, compile_flags=flags),
        tl2triton.compile(ADD, pass_configs={PassConfigKey.TL_DEVICE_COMPILE_FLAGS: flags}, compile_flags="-O2"),
        tl2triton.compile(each(lambda a, b: T.annotate_compile_flags(flags) or a)),
        tl2triton.compile(ADD.with_attr("tilelang_pass_configs", {"tl.device_compile_flags": flags})),
    ]
    kernels += pickle.loads(pickle.dumps(kernels))
    assert {kernel.options for kernel in kernels} == {replace(Options(), **options)}


def test_what_only_tunes_is_listed_as_ignored_once():
    flags = ["-O3 -D NDEBUG -DN=1", "-I'/a b'", "--ptxas-options=-v,--register-usage-level=10", "--prec-div=false"]
    configs = {PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True, "tir.disable_vectorize": True}
    target = {"kind": "cuda", "arch": "sm_90a", "max_num_threads": 256}
    kernel = tl2triton.compile(ADD, compile_flags=flags, pass_configs=configs, target=target)
    assert ignored(kernel) == [
        *("tl.disable_warp_specialized=True", "tir.disable_vectorize=True", "-O3", "-DNDEBUG", "-DN=1", "-I/a b", "-v"),
        *("--register-usage-level=10", "--prec-div=false", "target max_num_threads=256"),
    ]
    assert "-O3" in kernel.explain()
    assert (kernel.target.name, kernel.fingerprint) == ("sm_90", tl2triton.compile(ADD).fingerprint)
    assert ignored(tl2triton.compile(ADD, target="llvm -mcpu=skylake")) == ["target llvm", "target mcpu=skylake"]


def test_every_pass_config_of_tilelang_is_known():
    configs = {key: False for key in PassConfigKey if "." in key.value}
    assert len(ignored(tl2triton.compile(ADD, pass_configs=configs))) == len(configs) - 4


@pytest.mark.parametrize(
    ("settings", "subject"),
    [
        ({"compile_flags": "--fast-and-loose"}, "--fast-and-loose"),
        ({"compile_flags": "--fmad=maybe"}, "--fmad=maybe"),
        ({"compile_flags": "-Dexpf=__expf"}, "-Dexpf=__expf"),
        ({"pass_configs": {"tl.enable_fast_maths": True}}, "tl.enable_fast_maths=True"),
        ({"target": "cuda -arch=hopper"}, "target arch=hopper"),
        ({"target": "hip -arch=sm_90"}, "target arch=sm_90"),
        ({"target": "cuda -turbo=1"}, "target turbo=1"),
    ],
)
def test_a_setting_that_is_not_known_warns_and_is_listed(settings, subject):
    with pytest.warns(UserWarning, match=f"main: {subject} is ignored"):
        kernel = tl2triton.compile(ADD, **settings)
    assert ignored(kernel) == [subject]


def test_an_unchecked_access_across_rows_warns_at_its_line():
    @T.prim_func
    def main(X: T.Tensor((4, 6), "float32"), Y: T.Tensor((24,), "float32")):
        with T.Kernel(1):
            ragged = T.alloc_fragment((4, 8), "float32")
            T.copy(X[0, 0], ragged)
            for i in T.Parallel(24):
                Y[i] = X[0, i]

    tl2triton.compile(main)
    with pytest.warns(UserWarning, match=r"X\[0, i\] may pass the end of a row") as heard:
        tl2triton.compile(main, pass_configs={PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True})
    assert [linecache.getline(warning.filename, warning.lineno).strip() for warning in heard] == ["Y[i] = X[0, i]"]


def test_settings_that_cannot_be_obeyed_or_read_are_refused():
    with pytest.raises(tl2triton.UnsupportedError, match=r"tirx\.add_lower_pass is refused"):
        tl2triton.compile(ADD, pass_configs={PassConfigKey.TIR_ADD_LOWER_PASS: [(0, print)]})
    with pytest.raises(TypeError, match="compile_flags: expected a string or a list of strings, got 3"):
        tl2triton.compile(ADD, compile_flags=3)
    with pytest.raises(ValueError, match="compile_flags: cannot split"):
        tl2triton.compile(ADD, compile_flags="-I'a")


def test_a_functions_attribute_names_its_outputs():
    assert tl2triton.compile(ADD.with_attr("tilelang_out_idx", [-1])).out_idx == [1]


def test_fmad_false_rounds_a_product_before_the_sum():
    kernel = tl2triton.compile(each(lambda a, b: a * a + b, 128), 1, compile_flags="--fmad=false")
    a = torch.randn(128, device=DEVICE)
    assert not kernel(torch.stack([a, -(a * a)])).any()
    assert ["FFMA" in made.build().sass for made in (kernel, tl2triton.compile(kernel.prim_func))] == [False, True]


TINY, SMALL = 2.0**-130, 2.0**-125


def multiplied_often(a, b):
    for _ in range(24):
        a = a * b
    return a


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: a * b, [0.0, -0.0, 0.0, 3.0]),
        (lambda a, b: T.if_then_else(a == 0, b, a), [1024.0, 1.0, SMALL, 3.0]),
        (lambda a, b: a, [TINY, -TINY, SMALL, 3.0]),
        (multiplied_often, [0.0, -0.0, 0.0, 3.0]),
        (lambda a, b: T.if_then_else(b > 1, b, multiplied_often(a, b)), [1024.0, -0.0, 0.0, 3.0]),
    ],
)
def test_ftz_flushes_the_operands_and_results_of_arithmetic(function, expected):
    x = torch.tensor([[TINY, -TINY, SMALL, 3.0], [1024.0, 1.0, 0.25, 1.0]], device=DEVICE)
    got = tl2triton.compile(each(function), 1, compile_flags="--ftz=true")(x)
    assert torch.equal(got.cpu().view(torch.int32), torch.tensor(expected).view(torch.int32))


def test_ftz_flushes_in_reductions():
    @T.prim_func
    def main(X: T.Tensor((2, 32), "float32"), Y: T.Tensor((2, 2), "float32")):
        with T.Kernel(1):
            tile, result = T.alloc_fragment((2, 32), "float32"), T.alloc_fragment(2, "float32")
            T.copy(X, tile)
            for n, reduce in enumerate((T.reduce_sum, T.reduce_absmax)):
                reduce(tile, result)
                T.copy(result, Y[n, :])

    kernel = tl2triton.compile(main, 1, compile_flags="--ftz=true")
    assert kernel(torch.tensor([[TINY] * 32, [SMALL] * 32], device=DEVICE)).tolist() == [[0, 32 * SMALL], [0, SMALL]]
