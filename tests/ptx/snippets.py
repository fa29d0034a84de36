"""Wraps a few lines of PTX in a kernel, for the executor's own tests."""

import numpy as np
import pytest
import torch

from tests import ptx
from tests.ptx import card

EXECUTORS = [pytest.param(ptx.execute, id="executor"), pytest.param(card.execute, id="gpu", marks=pytest.mark.gpu)]
"""A test that takes both shows that the expected values are a GPU's."""

_KERNEL = """\
.version 8.5
.target sm_90a
.address_size 64
.extern .shared .align 16 .b8 tile[]; {outside}
.visible .entry snippet(.param .u64 out_param, .param .u64 data_param) {directives} {{
.reg .pred p, q; .reg .b16 h, h<4>; .reg .b32 r, r<16>, t, block, mine; .reg .b64 d, d<16>, out, data;
mov.u32 t, %tid.x; mov.u32 block, %ctaid.x; mov.u32 mine, tile; mad.lo.u32 mine, t, 4, mine;
ld.param.u64 data, [data_param]; ld.param.u64 out, [out_param]; mov.u32 r, %ntid.x;
mad.lo.u32 r, block, r, t; mad.wide.u32 out, r, {row}, out; mov.u32 r, 0;
{body}
}}
"""
FIRST_LINE = _KERNEL.splitlines().index("{body}") + 1


def kernel(body, outside="", row=4, cluster=1):
    """`t` is the thread, `mine` its word of the shared `tile`, and `out` its `row` bytes of the output."""
    directives = f".explicitcluster .reqnctapercluster {cluster}" * (cluster > 1)
    return ptx.Program(_KERNEL.format(body=body, outside=outside, row=row, directives=directives))


def rows(body, dtype, width, threads=32, blocks=1, data=None, outside="", cluster=1, execute=ptx.execute, **settings):
    """What each thread leaves in its row of the output. `data` points to a copy of the array."""
    out = np.zeros((blocks * threads, width), dtype)
    given = torch.tensor(np.ascontiguousarray(np.zeros(1) if data is None else data).ravel().view(np.uint8))
    program = kernel(body, outside, out[0].nbytes, cluster)
    execute(program, blocks, threads, [torch.from_numpy(out.view(np.uint8)), given], shared_bytes=1024, **settings)
    return out


def each(body, threads=32, **settings):
    """The value of `r` in each thread, or 0 if it exits early."""
    return rows(f"{body}\nst.global.b32 [out], r;", np.int32, 1, threads, **settings)[:, 0].tolist()
