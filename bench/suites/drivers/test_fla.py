"""The TileLang kernels of fla_core 0.6.0 against PyTorch. conftest.py says how to run them.

Each test calls a TileLang entry point itself, since the library's dispatcher falls back to Triton without a word. The
kernels take gates as logs to base 2, and give gradients for natural logs.
"""

import math
from importlib import import_module
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from conftest import DEVICE, assert_near, chunks, decays, inverse, leaf, normal, running_sum, tokens, uniform, unit

LOG2E = math.log2(math.e)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def cases(**named):
    return pytest.mark.parametrize("size", named.values(), ids=named.keys())


def gates(*shape):
    return -0.1 * uniform(*shape)


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def assert_all_near(names, got, want):
    assert_near(**dict(zip(names.split(), zip(got, want, strict=True), strict=True)))


# Attention: lengths, query heads, key heads, head size, dtype, and whether it is packed, gated, windowed and has sinks.
attention_sizes = cases(
    small=((96, 96), 2, 1, 64, FP16, False),  # Triton's interpreter has no bfloat16.
    small_with_extras=((70, 150), 2, 1, 128, FP16, True),
    large=((4096, 4096), 32, 8, 128, BF16, False),
)


def attention(lengths, heads, key_heads, dim, dtype, extras):
    """Inputs, results and gradients of causal attention."""
    shape = (1, sum(lengths)) if extras else (len(lengths), lengths[0])
    p = SimpleNamespace(scale=dim**-0.5, options={"g_cumsum": None, "sink_bias": None})
    p.q, p.k, p.v, p.do = (normal(*shape, n, dim, dtype=dtype) for n in (heads, key_heads, key_heads, heads))
    q, k, v, g, sink = inputs = [leaf(x) for x in (p.q, p.k, p.v, gates(*shape, heads).cumsum(1), uniform(heads))]
    place = torch.arange(shape[1], device=DEVICE)
    seen = place[:, None] >= place
    if extras:
        sequence = torch.bucketize(place, offsets(lengths).long(), right=True)
        seen &= (sequence[:, None] == sequence) & (place[:, None] - place < 80)
        p.options = {"g_cumsum": g.detach() * LOG2E, "sink_bias": sink.detach() * LOG2E}
        p.options |= {"window_size": 80, "cu_seqlens": offsets(lengths)}
    p.o, p.lse = torch.empty_like(p.q), torch.empty(*shape, heads, device=DEVICE)
    for head in range(heads):
        shared = head * key_heads // heads
        scores = p.scale * q[:, :, head] @ k[:, :, shared].mT
        if extras:
            scores = scores + g[:, :, head, None] - g[:, None, :, head]
        scores = scores.masked_fill(~seen, -math.inf)
        lse = torch.logaddexp(scores.logsumexp(-1), sink[head]) if extras else scores.logsumexp(-1)
        o = (scores - lse[..., None]).exp() @ v[:, :, shared]
        o.backward(p.do[:, :, head].float())
        p.o[:, :, head], p.lse[:, :, head] = o.detach(), lse.detach() * LOG2E
    p.gradients = [x.grad for x in inputs if x.grad is not None]
    return p


@attention_sizes
def test_attention_forward(size):
    from fla.ops.attn.backends.tilelang.parallel import parallel_attn_fwd_tilelang

    p = attention(*size)
    o, lse = parallel_attn_fwd_tilelang(p.q, p.k, p.v, scale=p.scale, **p.options)
    assert_near(o=(o, p.o))
    assert_near(1e-3, lse=(lse, p.lse))


@attention_sizes
def test_attention_backward(size):
    from fla.ops.attn.backends.tilelang.parallel import parallel_attn_bwd_tilelang

    p = attention(*size)
    got = parallel_attn_bwd_tilelang(p.q, p.k, p.v, p.o, lse=p.lse, do=p.do, scale=p.scale, **p.options)
    assert_near(**dict(zip(("dq", "dk", "dv", "dg", "dsink"), zip(got, p.gradients, strict=False), strict=False)))


@cases(small=(2, 128, 1, 2, 128), large=(4, 2048, 16, 32, 128))
def test_gated_delta_backward(size):
    from fla.ops.common.backends.tilelang.chunk_bwd import chunk_bwd_dqkwg_tilelang

    batch, length, key_heads, heads, dim = size
    q, k = (unit(batch, length, key_heads, dim) for _ in range(2))
    v, w, do, dv = (normal(batch, length, heads, dim) for _ in range(4))
    h, dh = (normal(batch, length // 64, heads, dim, dim, scale=scale) for scale in (0.5, 0.05))
    g = running_sum(gates(batch, length, heads), 64)
    got = chunk_bwd_dqkwg_tilelang(q, k, v, do, h, dh, w=w, g=g * LOG2E, dv=dv)

    inputs = [leaf(x) for x in (q, k, w, g)]
    q, k, w, g = (chunks(x.repeat_interleave(heads // x.shape[2], 2), 64) for x in inputs)
    v, h, last = chunks(v, 64), h.float(), g[..., -1:, None]
    o = dim**-0.5 * (g[..., None].exp() * q @ h + decays(g) * (q @ k.mT) @ v)
    state = last.exp() * h + k.mT @ ((last - g[..., None]).exp() * v)
    want = torch.autograd.grad((o, state, -w @ h), inputs, (chunks(do, 64), dh.float(), chunks(dv, 64)))
    assert_all_near("dq dk dw dg", got, want)


@cases(small=(2, 128, 2, 128), large=(4, 2048, 16, 128))
def test_kda_backward(size):
    from fla.ops.kda.backends.tilelang.chunk_bwd_dqkg import chunk_kda_bwd_wy_dqkg_fused_tilelang as backward

    batch, length, heads, dim = size
    q, k, g, beta = unit(*size), unit(*size), running_sum(gates(*size), 64), uniform(batch, length, heads)
    v, v_new, do, dv = normal(*size), normal(*size), normal(*size), normal(*size, scale=0.1)
    h, dh = (normal(batch, length // 64, heads, dim, dim, scale=scale) for scale in (0.5, 0.05))
    lower = normal(batch, length, heads, 64, scale=0.05)
    got = backward(q, k, v, v_new, g * LOG2E, beta, tokens(inverse(chunks(lower, 64)), BF16), h, do, dh, dv)

    inputs = [leaf(x) for x in (q, k, v, beta, g, lower)]
    q, k, v, beta, g, lower = (chunks(x, 64) for x in inputs)
    h, last = h.float(), g[..., -1:, :]
    o = dim**-0.5 * (q * g.exp()) @ h
    state = last.mT.exp() * h + (k * (last - g).exp()).mT @ chunks(v_new, 64)
    written = inverse(lower) @ (beta[..., None] * (v - (k * g.exp()) @ h))
    want = torch.autograd.grad((o, state, written), inputs, (chunks(do, 64), dh.float(), chunks(dv, 64)))
    assert_all_near("dq dk dv dbeta dg dA", got, want)


@cases(small=(1, 128, 2, 64), large=(4, 2048, 32, 64))
def test_rwkv6_scores(size):
    from fla.ops.rwkv6.backends.tilelang.chunk_fwd_intra import chunk_rwkv6_fwd_intra_tilelang

    q, k, bonus, g = normal(*size), normal(*size), normal(*size[2:]), gates(*size) * LOG2E
    after = running_sum(g, 64)
    got = chunk_rwkv6_fwd_intra_tilelang(q, k, after, after - g, bonus, 0.125)
    earlier = (chunks(q * (after - g).exp2(), 64) @ chunks(k / after.exp2(), 64).mT).tril(-1)
    own = chunks(q.float() * k * bonus, 64).sum(-1).diag_embed()
    assert_near(5e-3, scores=(got, tokens(0.125 * (earlier + own))))


sinkhorn_sizes = cases(small=(3, 3, 3), small_in_tiles=(130, 4, 4), large=(32768, 4, 4))


@sinkhorn_sizes
def test_sinkhorn_forward(size):
    from fla.ops.utils.sinkhorn.naive import naive_sinkhorn
    from fla.ops.utils.sinkhorn.tilelang import sinkhorn_fwd_tilelang

    logits = normal(*size, dtype=FP32)
    assert_near(1e-4, matrix=(sinkhorn_fwd_tilelang(logits, 20)[0], naive_sinkhorn(logits, 20)))


@sinkhorn_sizes
def test_sinkhorn_backward(size):
    from fla.ops.utils.sinkhorn.naive import naive_sinkhorn
    from fla.ops.utils.sinkhorn.tilelang import sinkhorn_bwd_tilelang

    logits, outer = leaf(normal(*size, dtype=FP32)), normal(*size, dtype=FP32)
    got = sinkhorn_bwd_tilelang(logits.detach(), outer, 20)
    assert_near(1e-4, gradient=(got, *torch.autograd.grad(naive_sinkhorn(logits, 20), logits, outer)))


# RWKV-7's rule, S = (diag(exp(g)) + b a') S + k v': batch, tokens, heads, head size, chunk size.
dplr_sizes = cases(small=(2, 48, 2, 64, 16), small_wide=(1, 64, 2, 128, 32), large=(4, 2048, 32, 64, 32))
wide_sizes = cases(small=(1, 64, 2, 128, 32), large=(4, 2048, 16, 128, 32))


def dplr_module(name):
    return import_module(f"fla.ops.generalized_delta_rule.dplr.backends.tilelang.{name}")


def dplr_inputs(*shape):
    key = unit(*shape)
    return normal(*shape), unit(*shape), normal(*shape), -key, (key * uniform(*shape)).to(BF16), gates(*shape)


def dplr(batch, length, heads, dim, size):
    """Every tensor that passes between the kernels, by the library's names and in its dtypes. `d` holds gradients."""
    shape, scale = (batch, length, heads, dim), dim**-0.5
    given = dict(zip(("q", "k", "v", "a", "b", "gk"), dplr_inputs(*shape), strict=True))
    h0, dht, do = uniform(batch, heads, dim, dim) - 0.5, uniform(batch, heads, dim, dim) - 0.5, normal(*shape)
    q, k, v, a, b, gk = (leaf(chunks(x, size)) for x in given.values())
    gi, last = gk.cumsum(3), gk.sum(3, keepdim=True)
    qg, ag, kg, bg = scale * q * gi.exp(), a * (gi - gk).exp(), k * (last - gi).exp(), b * (last - gi).exp()
    # Made anew, so that the gradients of qg and ag leave the scores out, as the library's do.
    from_q, from_a, to_k, to_b = scale * q * gi.exp(), a * (gi - gk).exp(), (k / gi.exp()).mT, (b / gi.exp()).mT
    A_qk, A_qb, A_ak, A_ab = from_q @ to_k, from_q @ to_b, from_a @ to_k, from_a @ to_b
    A_inv = inverse(-A_ab)
    w, u, v_direct = A_inv @ ag, A_inv @ A_ak.tril(-1) @ v, v.clone()
    states, written, outputs = [leaf(h0)], [], []
    by_chunk = (x.unbind(1) for x in (qg, kg, bg, w, u, v_direct, A_qk.tril(), A_qb.tril(), last))
    for qs, ks, bs, ws, us, vs, qk, qb, total in zip(*by_chunk, strict=True):
        written.append(ws @ states[-1] + us)
        outputs.append(qs @ states[-1] + qk @ vs + qb @ written[-1])
        states.append(total.mT.exp() * states[-1] + ks.mT @ vs + bs.mT @ written[-1])
    o = torch.stack(outputs, 1)

    nodes = {"q": q, "k": k, "v": v, "a": a, "b": b, "gk": gk, "qg": qg, "kg": kg, "ag": ag, "bg": bg, "w": w, "u": u}
    nodes |= {"v_direct": v_direct, "A_ak": A_ak, "A_ab": A_ab}
    sources = [*nodes.values(), last, states[0]]
    *found, dlast, dh0 = torch.autograd.grad((o, states[-1]), sources, (chunks(do, size), dht))
    d = SimpleNamespace(**{name: tokens(x, BF16) for name, x in zip(nodes, found, strict=True)}, o=do, h0=dh0, ht=dht)
    d.last = dlast.reshape(-1, heads, dim).contiguous()
    halves = {"qg": qg, "kg": kg, "ag": ag, "bg": bg, "w": w, "u": u, "A_qk": A_qk.tril(), "A_qb": A_qb.tril(), "o": o}
    p = SimpleNamespace(**given, **{name: tokens(x, BF16) for name, x in halves.items()}, d=d, scale=scale, size=size)
    p.gi, p.ge, p.v_new = tokens(gi * LOG2E), tokens((gi - gk) * LOG2E), tokens(torch.stack(written, 1), BF16)
    p.A_ak, p.A_ab, p.A_inv = tokens(A_ak.tril(-1), FP16), tokens(A_ab.tril(-1), FP16), tokens(A_inv)
    p.h0, p.h, p.ht = h0, torch.stack(states[:-1], 1).detach().to(BF16), states[-1].detach()
    return p


def assert_fields_near(got, p, names):
    assert_all_near(names, got, [getattr(p, name) for name in names.split()])


def blanks(*like):
    return [torch.full_like(x, math.nan) for x in like]


@wide_sizes
def test_dplr_cumsum(size):
    g = gates(*size[:4])
    got = dplr_module("cumsum").chunk_local_cumsum(g, size[4], LOG2E)
    want = running_sum(g, size[4])
    assert_near(2e-3, gi=(got[0], want * LOG2E), ge=(got[1], (want - g) * LOG2E))


@cases(small=((40, 7, 64), 2), large=((3000, 517, 2048, 2627), 16))
def test_dplr_cumsum_packed(size):
    lengths, heads = size
    g, counts = gates(1, sum(lengths), heads, 128), [math.ceil(length / 32) for length in lengths]
    places = [(sequence, chunk) for sequence, count in enumerate(counts) for chunk in range(count)]
    places = torch.tensor(places, dtype=torch.int32, device=DEVICE)
    layout = dplr_module("layout").ChunkLayout(offsets(lengths), places, offsets(counts))
    got = dplr_module("cumsum").chunk_local_cumsum(g, 32, LOG2E, layout.cu_seqlens, layout)
    want = torch.cat([chunk.cumsum(1) for sequence in g.split(lengths, 1) for chunk in sequence.split(32, 1)], 1)
    assert_near(2e-3, gi=(got[0], want * LOG2E), ge=(got[1], (want - g) * LOG2E))


@wide_sizes
def test_dplr_scores(size):
    p = dplr(*size)
    got = dplr_module("chunk_A_fwd").chunk_dplr_fwd_intra(p.q, p.k, p.a, p.b, p.gi, p.ge, p.scale, p.size)
    assert_fields_near(got, p, "A_ab A_qk A_ak A_qb qg kg ag bg")


@cases(small=(2, 48, 2, 64, 16), large=(4, 2048, 32, 64, 32))
def test_dplr_scores_from_gates(size):
    p = dplr(*size)
    got = dplr_module("chunk_A_fwd").chunk_dplr_fwd_intra_from_gk(p.q, p.k, p.a, p.b, p.gk, p.scale, p.size)
    assert_fields_near(got, p, "A_ab A_qk A_ak A_qb qg kg ag bg gi")


@dplr_sizes
def test_dplr_solve(size):
    p = dplr(*size)
    got = dplr_module("wy_fast_fwd").prepare_wy_repr_fwd(p.ag, p.v, p.A_ak, p.A_ab, chunk_size=p.size)
    assert_fields_near(got, p, "w u A_inv")


@cases(small=(1, 128, 2, 64, 64), large=(4, 2048, 32, 64, 64))
def test_dplr_solve_in_blocks(size):
    """Chunks of 64 have an inverse of their own."""
    test_dplr_solve(size)


@dplr_sizes
def test_dplr_states(size):
    p, states = dplr(*size), dplr_module("chunk_h_fwd").chunk_dplr_fwd_h
    got = states(p.kg, p.v, p.w, p.u, p.bg, p.gi, p.h0, True, chunk_size=p.size)
    assert_fields_near(got, p, "h v_new ht")


@dplr_sizes
def test_dplr_output(size):
    p, output = dplr(*size), dplr_module("chunk_ho_fwd").chunk_dplr_fwd_ho
    got = output(p.qg, p.kg, p.v, p.w, p.u, p.bg, p.gi, p.A_qk, p.A_qb, p.h0, True, chunk_size=p.size)
    assert_fields_near(got, p, "o ht")


@dplr_sizes
def test_dplr_output_backward(size):
    p, backward = dplr(*size), dplr_module("chunk_stream_bwd").chunk_dplr_bwd_stream_into
    want = p.d.qg, p.d.kg, p.d.w, p.d.bg, p.d.last, p.d.u, p.d.v_direct, p.d.h0
    inputs = p.qg, p.bg, p.w, p.kg, p.v, p.v_new, p.gi, p.h, p.h0, p.d.ht, p.d.o, p.A_qb, p.A_qk
    got = backward(*inputs, *blanks(*want), chunk_size=p.size)
    assert_all_near("dqg dkg dw dbg dlast du dv dh0", got, want)


@dplr_sizes
def test_dplr_solve_backward(size):
    p, backward = dplr(*size), dplr_module("wy_fast_bwd").chunk_dplr_bwd_wy_repr_into
    want = p.d.A_ab, p.d.A_ak, p.d.v, p.d.ag
    got = backward(p.A_inv, p.A_ak, p.v, p.ag, p.d.w, p.d.u, p.d.v_direct, *blanks(*want), chunk_size=p.size)
    assert_all_near("dA_ab dA_ak dv dag", got, want)


@dplr_sizes
def test_dplr_scores_backward(size):
    p, backward = dplr(*size), dplr_module("chunk_A_bwd").chunk_dplr_bwd_dqk_intra_fused_qside_into
    want = p.d.q, p.d.k, p.d.a, p.d.b, p.d.gk.float()
    inputs = p.q, p.k, p.a, p.b, p.gi, p.ge, p.d.o, p.v, p.v_new, p.d.A_ak, p.d.A_ab, p.d.qg, p.d.kg, p.d.ag, p.d.bg
    raw = p.gk if size[3] == 64 else None  # As the library chooses.
    got = backward(*inputs, p.d.last, *blanks(*want), gk=raw, scale=p.scale, chunk_size=p.size)
    assert_all_near("dq dk da db dgk", got, want)


@cases(small=(2, 40, 1, 64, 16), small_wide=(1, 75, 1, 128, 32))
def test_dplr_whole(size):
    """All the kernels in turn, on a length that ends inside a chunk. It has no size to time."""
    from fla.ops.generalized_delta_rule.dplr.naive import dplr_recurrence

    inputs, do = [x.requires_grad_() for x in dplr_inputs(*size[:4])], normal(*size[:4])
    o, _ = dplr_module("chunk").chunk_dplr_delta_rule_tilelang(*inputs, chunk_size=size[4])
    want = dplr_recurrence(*(x.float().transpose(1, 2) for x in inputs))[0].transpose(1, 2)
    assert_near(o=(o, want))
    got, want = (torch.autograd.grad(x, inputs, do.to(x.dtype)) for x in (o, want))
    assert_all_near("dq dk dv da db dgk", got, want)
