"""Past a limit comes a quick, located refusal; large grids work."""

import json

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.processes import python
from tests.support import DEVICE
from tl2triton import limits

SECONDS = 20
MORE_BYTES = 1 << 30

OVERSIZED = f"""
import itertools, json, resource, signal

import tl2triton
import tl2triton.language as T


@T.macro
def statements(X):
    for n in itertools.count():
        X[0] = n


@T.macro
def recursion(X):
    recursion(X)


@T.macro
def loops(X):
    for _ in T.grid(*[X[0]] * 30):
        X[1] += 1


@T.macro
def branches(X, count=60):
    for n in list(range(count)):
        if X[n] < 0:
            T.thread_return()
    X[0] = 1


@T.macro
def chain(X):
    branches(X, 2000)


@T.macro
def buffer(X):
    T.clear(T.alloc_shared((1 << 20, 1 << 20), "int32"))


@T.macro
def tile(X):
    rows, columns = T.alloc_fragment((4096,), "int32"), T.alloc_fragment((4096,), "int32")
    T.copy(X, rows)
    T.copy(X, columns)
    for i, j in T.Parallel(4096, 4096):
        rows[i] += columns[j]
    T.copy(rows, X)


@T.macro
def scratch(X):
    for table in [T.alloc_shared((1 << 20,), "int32") for _ in range(3)]:
        for i in T.Parallel(4096):
            table[X[i]] = i
        T.copy(table[0:4096], X)


@T.macro
def threads(X):
    pass


def refusal(body):
    try:
        @T.prim_func
        def program(X: T.Tensor((4096,), "int32")):
            with T.Kernel(1, threads=2048 if body is threads else 128):
                body(X)

        tl2triton.compile(program).get_kernel_source(target="sm_90")
    except tl2triton.CompileError as error:
        return str(error)


import tl2triton.runtime.kernel

with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + {MORE_BYTES}
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in "statements recursion loops branches chain buffer tile scratch threads".split():
    signal.setitimer(signal.ITIMER_PROF, {SECONDS})
    print(json.dumps([name, refusal(globals()[name])]), flush=True)
"""

LIMITS = {
    "statements": limits.MAX_STATEMENTS,
    "recursion": limits.MAX_MACRO_DEPTH,
    "loops": limits.MAX_LOOP_DEPTH,
    "branches": limits.MAX_BRANCH_DEPTH,
    "chain": "nested too deeply",
    "buffer": limits.MAX_TILE_ELEMENTS,
    "tile": limits.MAX_TILE_ELEMENTS,
    "scratch": limits.MAX_SCRATCH_BYTES,
    "threads": limits.MAX_THREADS,
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    """Each message, from one process with a cap on its memory and on each program's processor time."""
    script = tmp_path_factory.mktemp("limits") / "oversized.py"
    script.write_text(OVERSIZED)
    done = python(str(script))
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", LIMITS)
def test_a_refusal_names_its_line_and_its_limit(refusals, name):
    place, _, message = refusals[name].partition(": ")
    assert place.rpartition(":")[0].endswith("oversized.py")
    assert str(LIMITS[name]) in message.replace(",", "")


def numbering(grid):
    """Each block writes its own ids."""

    @T.prim_func
    def number(X: T.Tensor(grid[::-1], "int32")):
        with T.Kernel(*grid) as (bx, by, bz):
            X[bz, by, bx] = (bz * grid[1] + by) * grid[0] + bx

    return tl2triton.compile(number)


@pytest.mark.parametrize("grid", [(2, 70_000, 1), (1, 2, 70_000)])
def test_a_large_grid_is_launched_along_one_axis(grid):
    (launched,) = numbering(grid).lowered("sm_90").kernels[0].grid
    assert launched.value == 140_000


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("grid", [(2, 70_000, 1), (3, 2, 70_000), (2, 65_535, 2)])
def test_every_block_of_a_large_grid_runs(grid, dynamic):
    x = torch.full(grid[::-1], -1, dtype=torch.int32, device=DEVICE)
    numbering(T.dynamic("x, y, z") if dynamic else grid)(x)
    assert torch.equal(x.flatten().cpu(), torch.arange(x.numel()).int())
