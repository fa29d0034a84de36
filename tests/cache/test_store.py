"""What is kept on disk, and the faults that it must survive."""

import errno
import os
import signal
import stat
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import tl2triton.language as T
from tests.processes import python
from tests.runtime_programs import instructions, numbers, scale
from tl2triton.cache import store
from tl2triton.hardware import triton_version
from tl2triton.runtime.kernel import Kernel


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TL2TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TL2TRITON_PLAIN_TRITON", raising=False)
    return tmp_path / "cache"


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def run_and_build():
    kernel, x = Kernel(scale(), -1), numbers(32)
    assert torch.equal(kernel(x), 2 * x)
    return instructions(kernel.build("sm_90"))


def test_a_second_build_compiles_nothing(monkeypatch):
    first = run_and_build()
    monkeypatch.delattr("triton.compiler.code_generator.ast_to_ttir")
    assert run_and_build() == first


@pytest.mark.parametrize(("umask", "modes"), [(0o077, {0o700, 0o600}), (0o022, {0o755, 0o644}), (0, {0o755, 0o644})])
def test_entries_are_versioned_and_only_their_owner_can_write_them(tmp_path, monkeypatch, umask, modes):
    folder, before = tmp_path / "new" / "cache", os.umask(umask)
    monkeypatch.setenv("TL2TRITON_CACHE_DIR", str(folder))
    try:
        run_and_build()
    finally:
        os.umask(before)
    assert [path.name for path in folder.iterdir()] == [store.FORMAT]
    assert {path.parent.name for path in entries(folder)} == {"modules", "binaries", "origins"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == modes


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    store.save("plans", "name", 1)
    (folder / store.FORMAT / "plans").chmod(0o777)
    assert store.load("plans", "name") is None


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[::-1]])
def test_damaged_entries_are_made_again(folder, damage):
    first = run_and_build()
    sizes = {path: path.stat().st_size for path in entries(folder)}
    for path in sizes:
        path.write_bytes(damage(path.read_bytes()))
    assert run_and_build() == first
    assert {path: path.stat().st_size for path in entries(folder)} == sizes


@pytest.mark.parametrize(("step", "number"), [("mkdir", errno.EROFS), ("fdopen", errno.ENOSPC)])
def test_a_read_only_or_full_folder_costs_only_time(folder, monkeypatch, step, number):
    def refuse(*args, **keywords):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Path if step == "mkdir" else os, step, refuse)
    assert any("st.global" in line for line in run_and_build())
    assert entries(folder) == []


def test_a_kill_in_mid_write_leaves_the_old_entry():
    store.save("plans", "name", "old")
    killed = python(
        "-c",
        "import resource, signal; from tl2triton.cache import store\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "store.save('plans', 'name', 'new' * 10_000)",
    )
    assert (killed.returncode, store.load("plans", "name")) == (-signal.SIGXFSZ, "old")
    store.save("plans", "name", "new")
    assert store.load("plans", "name") == "new"


EIGHT_AT_ONCE = """
import multiprocessing, torch
from tl2triton.runtime.kernel import Kernel
from tests.runtime_programs import instructions, scale

def work(_):
    kernel, x = Kernel(scale(), -1), torch.arange(32.0)
    together.wait()
    assert torch.equal(kernel(x), 2 * x)
    return kernel.fingerprint, *instructions(kernel.build("sm_90"))

context = multiprocessing.get_context("fork")
together = context.Barrier(8)
with context.Pool(8) as pool:
    results = set(pool.map(work, range(8), 1))
print(len(results), results.pop()[0])
"""


def test_eight_processes_share_a_folder_and_agree_on_names(folder):
    done = python("-c", EIGHT_AT_ONCE, CUDA_VISIBLE_DEVICES="")
    assert done.stdout.split() == ["1", Kernel(scale(), -1).fingerprint], done.stderr
    assert {path.suffix for path in entries(folder)} == {".json", ".py"}


def test_a_key_changes_with_our_version_and_tritons(monkeypatch):
    keys = {store.key("a", "b"), store.key("ab")}
    monkeypatch.setattr(store, "__version__", "99")
    keys.add(store.key("ab"))
    monkeypatch.setattr(triton_version, "full_version", lambda: "3.6.99")
    assert len({*keys, store.key("ab")}) == 4


def applying(offset, weight):
    constant = tl.constexpr(offset)

    @triton.jit
    def shifted(x):
        return x + constant

    @T.macro
    def weighted(x):
        return x * weight

    @T.prim_func
    def apply(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                Y[i] = T.call_triton(shifted, weighted(X[i]))

    return apply


def test_closures_macros_triton_functions_options_and_targets_all_tell_entries_apart():
    kernels = [Kernel(applying(*values), -1) for values in ((1, 2), (3, 2), (1, 5))]
    kernels.append(Kernel(applying(1, 2), -1, options={"num_warps": 8}))
    assert len({kernel.fingerprint for kernel in kernels}) == 4
    assert Kernel(applying(1, 2), -1).fingerprint == kernels[0].fingerprint
    builds = [*(kernel.build("sm_90") for kernel in kernels), kernels[0].build("sm_80")]
    assert len({built[0].asm["cubin"] for built in builds}) == 5


def test_a_tilde_in_the_folder_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TL2TRITON_CACHE_DIR", "~/kernels")
    assert store.directory() == tmp_path / "kernels"
