"""The Hopper kernels of flash_qla 0.1.3, a gated delta rule, against PyTorch. conftest.py says how to run them."""

from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
import torch
from conftest import DEVICE, assert_near, chunks, decays, inverse, leaf, normal, running_sum, tokens, uniform, unit

CHUNK, DIM = 64, 128
SCALE = DIM**-0.5
BF16 = torch.bfloat16

# Batch, tokens, key heads, value heads. The large one has the heads of Qwen3-Next.
sizes = pytest.mark.parametrize("size", [(2, 192, 1, 2), (4, 2048, 16, 32)], ids=["small", "large"])
# Pieces of each sequence, heads. The library cuts long sequences into pieces that run at once.
pieces = pytest.mark.parametrize("counts, heads", [((3, 1), 2), ((16, 9, 7), 16)], ids=["small", "large"])


@pytest.fixture
def qla():
    from flash_qla.ops.gated_delta_rule import chunk

    return chunk


def gates(*shape):
    """Logs of decays. The first head forgets in a few hundred tokens, and the last in a few dozen."""
    return -uniform(*shape) * torch.linspace(0.01, 0.2, shape[-1], device=DEVICE)


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def per_value_head(x, heads):
    return x.repeat_interleave(heads // x.shape[2], 2)


def problem(batch, length, key_heads, heads):
    """Inputs as the kernels take them: `g` is summed within chunks, and `a` is what `kkt_solve` gives."""
    p = SimpleNamespace(q=unit(batch, length, key_heads, DIM), k=unit(batch, length, key_heads, DIM))
    p.v, p.do = normal(batch, length, heads, DIM), normal(batch, length, heads, DIM)
    p.g, p.beta = running_sum(gates(batch, length, heads), CHUNK), uniform(batch, length, heads)
    p.h0, p.dht = (normal(batch, heads, DIM, DIM, dtype=torch.float32, scale=scale) for scale in (0.5, 0.05))
    k = chunks(per_value_head(p.k, heads), CHUNK)
    p.a = tokens(inverse(chunks(p.beta, CHUNK)[..., None] * k @ k.mT), BF16)
    return p


def delta_rule(q, k, v, g, beta, state):
    """The outputs, and the state before each chunk and after the last."""
    q, k = per_value_head(q, v.shape[2]), per_value_head(k, v.shape[2])
    outputs, states = [], [state]
    for qs, ks, vs, gs, betas in zip(*(chunks(x, CHUNK).unbind(1) for x in (q, k, v, g, beta)), strict=True):
        decay, gs, betas = decays(gs), gs[..., None], betas[..., None]
        written = inverse(betas * decay * (ks @ ks.mT)) @ (betas * (vs - gs.exp() * ks @ states[-1]))
        outputs.append(SCALE * (gs.exp() * qs @ states[-1] + decay * (qs @ ks.mT) @ written))
        last = gs[:, :, -1:]
        states.append(last.exp() * states[-1] + ks.mT @ ((last - gs).exp() * written))
    return torch.cat(outputs, 2).transpose(1, 2), states


@sizes
def test_cumsum(qla, size):
    g = gates(size[0], size[1], size[3])
    forward = qla.chunk_local_cumsum(g, CHUNK)
    backward = qla.chunk_local_cumsum(g, CHUNK, reverse=True)
    assert_near(1e-5, forward=(forward, running_sum(g, CHUNK)))
    assert_near(1e-5, backward=(backward, running_sum(g.flip(1), CHUNK).flip(1)))


@sizes
def test_group_reduce(qla, size):
    batch, length, key_heads, heads = size
    x = normal(batch, length, heads, DIM)
    assert_near(5e-3, sum=(qla.group_reduce_vector(x, key_heads), x.float().unflatten(2, (key_heads, -1)).sum(3)))


@sizes
def test_kkt_solve(qla, size):
    p = problem(*size)
    a, eye = qla.kkt_solve(p.k, p.beta), torch.eye(CHUNK, device=DEVICE)
    assert_near(below_the_diagonal=(chunks(a, CHUNK) - eye, chunks(p.a, CHUNK) - eye))


@sizes
def test_forward(qla, size):
    p = problem(*size)
    o, _, final = qla.fused_gdr_fwd(p.q, p.k, p.v, p.a, p.g, p.beta, SCALE, p.h0)
    want, states = delta_rule(p.q, p.k, p.v, p.g, p.beta, p.h0)
    assert_near(o=(o, want), final=(final, states[-1]))


@sizes
def test_states(qla, size):
    p = problem(*size)
    h, final, _ = qla.fused_gdr_h(p.k, p.v, p.a, p.g, p.beta, p.h0)
    _, states = delta_rule(p.q, p.k, p.v, p.g, p.beta, p.h0)
    assert_near(h=(h, torch.stack(states[:-1], 1)), final=(final, states[-1]))


@pytest.mark.parametrize("size", [(2, 128, 1, 2), (16, 512, 4, 8)], ids=["small", "large"])
def test_transitions(qla, size):
    """A piece takes a state S to `added + kept @ S`."""
    batch, length, _, heads = size
    p, eye = problem(*size), torch.eye(DIM, device=DEVICE).expand(batch, heads, DIM, DIM)
    packed = [x.flatten(0, 1)[None] for x in (p.k, p.v, p.a, p.g, p.beta)]
    every_chunk = torch.full((batch, heads), length // CHUNK, dtype=torch.int32, device=DEVICE)
    where = {"cu_seqlens": offsets([length] * batch), "num_warmup_chunks": every_chunk}
    _, added, kept = qla.fused_gdr_h(*packed, output_h=False, **where)
    assert_near(added=(added, delta_rule(p.q, p.k, p.v, p.g, p.beta, eye * 0)[1][-1]))
    assert_near(kept=(kept, delta_rule(p.q, p.k, p.v * 0, p.g, p.beta, eye)[1][-1]))


@sizes
def test_state_gradients(qla, size):
    p = problem(*size)
    _, dh0 = qla.fused_gdr_dh(p.q, p.k, p.a, p.g, p.beta, p.do, p.dht, output_dh=False, scale=SCALE)
    o, states = delta_rule(p.q, p.k, p.v, p.g, p.beta, leaf(p.h0))
    assert_near(dh0=(dh0, *torch.autograd.grad((o, states[-1]), states[0], (p.do.float(), p.dht))))


@sizes
def test_backward(qla, size):
    p = problem(*size)
    inputs = [leaf(x) for x in (per_value_head(p.q, size[3]), per_value_head(p.k, size[3]), p.v, p.g, p.beta, p.h0)]
    o, states = delta_rule(*inputs)
    h = torch.stack(states[:-1], 1).detach().to(BF16)
    want = torch.autograd.grad((o, states[-1]), inputs, (p.do.float(), p.dht))
    got = qla.fused_gdr_bwd(p.q, p.k, p.v, p.a, p.g, p.beta, p.do, p.dht, h, SCALE)
    assert_near(**dict(zip(("dq", "dk", "dv", "dg", "dbeta", "dh0"), zip(got, want, strict=True), strict=True)))


def warmup_problem(counts, heads, length=512):
    """Summed gates, each chunk's total by piece, the pieces' offsets, and which pieces start and end a sequence."""
    g = running_sum(gates(1, sum(counts) * length, heads), CHUNK)
    first = torch.tensor([n == 0 for count in counts for n in range(count)], device=DEVICE)
    totals = g[0, CHUNK - 1 :: CHUNK].unflatten(0, (sum(counts), -1))
    return g, totals, offsets([length] * sum(counts)), first, first.roll(-1)


def warmup(totals, exempt):
    """How many chunks it takes to decay by e^10, and whether a piece has too few."""
    short = totals.cumsum(1) >= -10
    needed = (short.sum(1) + 1).clamp(max=totals.shape[1])
    return (needed * ~exempt[:, None]).int(), short[:, -1] & ~exempt[:, None]


@pieces
def test_warmup_chunks(qla, counts, heads):
    g, totals, starts, _, last = warmup_problem(counts, heads)
    needed, too_few = qla.get_warmup_chunks(g, starts, last)
    want = warmup(totals.flip(1), last)
    assert torch.equal(needed, want[0]) and torch.equal(too_few[~last], want[1][~last])  # The rest is not written.


@pieces
def test_warmup_chunks_both_ways(qla, counts, heads):
    g, totals, starts, first, last = warmup_problem(counts, heads)
    got = qla.get_warmup_chunks_bidi(g, starts, last, first)
    forward, backward = warmup(totals.flip(1), last), warmup(totals, first)
    want = torch.maximum(forward[0], backward[0]), backward[0], forward[1], backward[1]
    assert all(torch.equal(*pair) for pair in zip(got, want, strict=True))


def chain_problem(counts, heads):
    """Each sequence's state, each piece's `added` and `kept`, and where `kept` counts."""
    count = sum(counts)
    used = torch.arange(count * heads, device=DEVICE).view(count, heads) % 5 != 3
    start = normal(len(counts), heads, DIM, DIM, dtype=torch.float32)
    return start, normal(count, heads, DIM, DIM), normal(count, heads, DIM, DIM, scale=0.08), used


def chain(start, added, kept, used, counts, step=1):
    """The state that enters each piece, and that leaves each sequence."""
    entering, leaving = torch.empty_like(added, dtype=torch.float32), []
    for state, (low, high) in zip(start, pairwise([0, *accumulate(counts)]), strict=True):
        for piece in range(low, high)[::step]:
            entering[piece] = state
            state = added[piece].float() + used[piece, :, None, None] * kept[piece].float() @ state
        leaving.append(state)
    return entering, torch.stack(leaving)


@pieces
def test_correct_initial_states(qla, counts, heads):
    start, added, kept, used = chain_problem(counts, heads)
    got = qla.correct_initial_states(start, added, kept, used, offsets(counts))
    assert_near(states=(got, chain(start, added, kept, used, counts)[0]))


@pieces
def test_correct_terminal_states(qla, counts, heads):
    start, added, kept, used = chain_problem(counts, heads)
    got = qla.correct_terminal_states(start, added, kept, used, offsets(counts))
    assert_near(gradients=(got, chain(start, added, kept.mT, used, counts, step=-1)[0]))


@pieces
def test_aggregate_states(qla, counts, heads):
    start, added, kept, used = chain_problem(counts, heads)
    used[:, 0] = True  # One unused piece makes a head's product zero.
    state, product = qla.aggregate_card_state(added, kept, used, offsets(counts), start)
    eye = torch.eye(DIM, device=DEVICE).expand_as(start)
    assert_near(state=(state, chain(start, added, kept, used, counts)[1]))
    assert_near(product=(product, chain(eye, added * 0, kept, used, counts)[1]))


@pytest.mark.parametrize(
    "lengths, key_heads, heads", [((70, 130), 1, 2), ((3000, 517, 2048, 2627), 16, 32)], ids=["small", "large"]
)
def test_packed_sequences(qla, lengths, key_heads, heads):
    """The public function, on sequences that end inside a chunk."""
    total = sum(lengths)
    q, k, v = unit(1, total, key_heads, DIM), unit(1, total, key_heads, DIM), normal(1, total, heads, DIM)
    g, beta = gates(1, total, heads), uniform(1, total, heads)
    o, _ = qla.chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens=offsets(lengths), auto_cp=False)
    for got, *inputs in zip(*(x.split(lengths, 1) for x in (o, q, k, v, g, beta)), strict=True):
        length = got.shape[1]
        q, k, v, g, beta = (torch.cat([x, x.new_zeros(1, -length % CHUNK, *x.shape[2:])], 1) for x in inputs)
        want, _ = delta_rule(q, k, v, running_sum(g, CHUNK), beta, torch.zeros(1, heads, DIM, DIM, device=DEVICE))
        assert_near(o=(got, want[:, :length]))
