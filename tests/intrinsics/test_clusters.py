"""Clusters: their barrier, each other's mbarriers and shared memory, and multicast."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests import support
from tests.backends import gluon
from tests.rewrites import whole_numbers
from tl2triton import reference
from tl2triton.errors import CompileError, SanitizerError, UnsupportedError


def ring(dims=(2, 2), meets="barrier", grid=(4, 2)):
    """Each block hands its tile on to the next rank, as often as the cluster has blocks but one, and sums them all."""
    size = dims[0] * dims[1]

    @T.prim_func
    def main(X: T.Tensor((*grid, 8, 64), "float16"), Y: T.Tensor((*grid, 8, 64), "float32")):
        with T.ClusterKernel(*grid, threads=64, cluster_dims=dims) as (x, y):
            tiles, total = T.alloc_shared((size, 8, 64), "float16"), T.alloc_fragment((8, 64), "float32")
            landed, after = T.alloc_cluster_barrier([1] * size), (T.block_rank_in_cluster() + 1) % size
            T.copy(X[x, y, :, :], tiles[0, :, :])
            T.copy(tiles[0, :, :], total)
            for step in T.serial(1, size):
                signal = landed[step] if meets == "mbarrier" else None
                T.copy_cluster(tiles[step - 1, :, :], tiles[step, :, :], dst_block=after, remote_barrier=signal)
                if meets == "mbarrier":
                    T.mbarrier_wait_parity(landed[step], 0)
                elif meets == "barrier":
                    T.cluster_arrive()
                    T.cluster_wait()
                for i, j in T.Parallel(8, 64):
                    total[i, j] += tiles[step, i, j] * step
            T.copy(total, Y[x, y, :, :])

    return main


@pytest.mark.parametrize("meets", ["barrier", "mbarrier"])
def test_blocks_pass_tiles_round_their_cluster(meets):
    x = whole_numbers(4, 2, 8, 64).half()
    kernel = gluon.check(ring(meets=meets), x, out_idx=[1])
    ranks = x.float().view(2, 2, 2, 8, 64).transpose(1, 2).reshape(2, 4, 8, 64)
    expected = ranks + sum(step * ranks.roll(step, 1) for step in range(1, 4))
    support.assert_same(kernel.result, expected.view(2, 2, 2, 8, 64).transpose(1, 2).reshape(x.shape))
    assert gluon.calls(kernel, "st_shared_cluster_v4_b32")
    reference.sanitize(kernel.program, [x, torch.empty(x.shape)], outputs=[1])


def test_the_sanitizer_finds_a_tile_that_is_read_before_it_lands():
    with pytest.raises(SanitizerError, match=r"tiles\[1, .*(before anything has written it)|race between blocks"):
        reference.sanitize(ring(meets="never").program, [torch.zeros(4, 2, 8, 64).half(), torch.empty(4, 2, 8, 64)])


def test_every_thread_of_a_cluster_arrives_at_one_blocks_barrier():
    @T.prim_func
    def main(Y: T.Tensor((4,), "int32"), Z: T.Tensor((2,), "int32")):
        with T.ClusterKernel(4, threads=96, cluster_dims=2) as block:
            everyone = T.alloc_cluster_barrier(192)
            Y[block] = block + 1
            T.mbarrier_arrive(everyone, 0)
            if T.block_rank_in_cluster() == 0:
                T.mbarrier_wait_parity(everyone, 0)
                Z[T.get_cluster_id()] = Y[block] * 10 + Y[block + 1]

    y, z = torch.zeros(4, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
    gluon.check(main, y, z)
    assert z.tolist() == [12, 34]


def test_a_cluster_runs_on_the_cpu_and_is_refused_where_there_is_none():
    x, kernel = whole_numbers(2, 1, 8, 64).half(), tl2triton.compile(ring((2, 1), grid=(2, 1)), out_idx=[1])
    support.assert_same(kernel(x), (x + x.flip(0)).float())
    for target in ("sm_80", "gfx942"):
        with pytest.raises(UnsupportedError, match="sm_90"):
            kernel.get_kernel_source(target=target)


@pytest.mark.parametrize(
    ("dims", "grid", "message"), [((2, 1), (3, 1), "part of a cluster"), ((3, 1), (3, 1), "a power of two")]
)
def test_a_cluster_that_cannot_be_launched_is_refused(dims, grid, message):
    with pytest.raises(CompileError, match=message):
        ring(dims, grid=grid)


def multicast(mask, only_leader=False, own_count=False):
    @T.prim_func
    def main(X: T.Tensor((16, 64), "float32"), Y: T.Tensor((8, 2, 64), "float32")):
        with T.ClusterKernel(8, threads=64, cluster_dims=4) as block:
            tile, landed = T.alloc_shared(64, "float32"), T.alloc_barrier(64)
            first, count = 2 * block, T.alloc_var("int32", init=block if own_count else 0)
            for step in T.serial(2):
                if not only_leader or T.block_rank_in_cluster() < 1:
                    T.tma_copy(X[first + count, :], tile, barrier=landed, cluster_mask=mask)
                T.mbarrier_arrive(landed)
                T.mbarrier_wait_parity(landed, step)
                T.copy(tile, Y[block, step, :])
                count += 1

    return main


@pytest.mark.parametrize(("mask", "sources"), [(0b1111, [0, 0, 0, 0]), (0b1010, [0, 1, 2, 1])])
def test_the_blocks_of_a_mask_get_the_tile_of_its_lowest_rank(mask, sources):
    x = whole_numbers(16, 64)
    kernel = support.check(multicast(mask), x, out_idx=[1])
    support.assert_same(kernel.result, x.view(2, 4, 2, 64)[:, sources].reshape(8, 2, 64))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only_leader": True}, "keeps a block of the mask from"),
        ({"own_count": True}, "depends on count, which may differ"),
    ],
)
def test_a_multicast_whose_source_a_block_cannot_know_is_refused(options, message):
    with pytest.raises(UnsupportedError, match=message):
        multicast(0b11, **options)
