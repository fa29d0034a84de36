"""Every row of the benchmark: an example, a shape, and tile configurations that both compilers are given.

A row's first configuration is the same-source figure; each side's fastest is the best-against-best
figure. The first comes from upstream's comparable example, but for split-K and linear attention
being pipelined here, and W4A16 at M=16, where upstream has only a large tile. The rows were fixed
before any tuning. Add rows; do not drop or change one.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    name: str
    workload: str
    """Rows of one workload share its weight in a mean."""
    example: str
    """`module` in examples/, or `module:backward` for its backward kernel."""
    shape: dict
    tiles: list[dict]
    work: float
    """Operations, or bytes where the unit is TB/s."""
    small: dict = field(default_factory=dict)
    """Sizes that replace the shape's on the CPU, and make it ragged."""
    unit: str = "TFLOP/s"
    dynamic: tuple[str, ...] = ()
    """Sizes that the kernel learns at run time."""
    tolerance: float = 2e-3
    """The largest relative error of a floating-point result. Integers must be equal."""


def tiles(names, *values):
    return [dict(zip(names.split(), value, strict=True)) for value in values]


GEMM = "block_M block_N block_K stages threads"
NARROW, WIDE, DEEP = (128, 128, 32, 3, 128), (128, 256, 64, 3, 256), (128, 128, 64, 3, 128)
ATTENTION = "block_M block_N stages threads"
SIMPLE, PIPELINED, HALF = (128, 128, 1, 128), (128, 128, 2, 256), (128, 64, 2, 128)
ROW_WISE = tiles("block_M threads", (1, 128), (1, 256), (1, 512))
GROUP_SIZES = (1500, 300, 2048, 77, 1024, 900, 1343, 1000)


def product(name, workload, example, M, N, K, configurations, small=(150, 264, 160), **rest):
    shape, small = (dict(zip("MNK", sizes, strict=True)) for sizes in ((M, N, K), small))
    return Row(name, workload, example, shape, configurations, **{"work": 2 * M * N * K, "small": small, **rest})


def attention(name, causal, *configurations):
    return Row(
        name,
        "causal attention" if causal else "attention",
        "attention",
        {"batch": 4, "seq": 4096, "heads": 32, "dim": 128, "causal": causal},
        tiles(ATTENTION, *configurations),
        work=(2 if causal else 4) * 4 * 32 * 4096**2 * 128,
        small={"batch": 1, "seq": 200, "heads": 2},
    )


ROWS = [
    product("gemm-narrow", "GEMM", "gemm", 4096, 4096, 4096, tiles(GEMM, NARROW, WIDE, DEEP)),
    product("gemm-4096", "GEMM", "gemm", 4096, 4096, 4096, tiles(GEMM, WIDE, NARROW, DEEP)),
    product("gemm-8192", "GEMM", "gemm", 8192, 8192, 8192, tiles(GEMM, WIDE, NARROW, DEEP)),
    product("gemm-ragged", "ragged GEMM", "gemm", 4001, 4000, 4040, tiles(GEMM, NARROW, WIDE, DEEP), dynamic=("M",)),
    product(
        "gemm-int8",
        "int8 GEMM",
        "gemm_int8",
        *(4096, 4096, 4096),
        tiles(GEMM, DEEP, (128, 128, 128, 3, 128), (128, 256, 128, 3, 256)),
        unit="TOP/s",
    ),
    product(
        "gemm-fp8",
        "fp8 GEMM",
        "gemm_fp8",
        *(4096, 4096, 4096),
        tiles("block_M block_N stages threads", (64, 128, 4, 128), (128, 128, 4, 256), (128, 64, 4, 128)),
        tolerance=5e-3,
    ),
    product(
        "gemm-split-k",
        "split-K GEMM",
        "gemm_split_k",
        *(1024, 1024, 16384),
        tiles(f"splits {GEMM}", (4, *NARROW), (4, *WIDE), (2, 128, 128, 64, 4, 128)),
    ),
    Row(
        "gemm-grouped",
        "grouped GEMM",
        "gemm_grouped",
        {"sizes": GROUP_SIZES, "N": 4096, "K": 4096},
        tiles(GEMM, (64, 128, 64, 2, 256), DEEP, WIDE),
        work=2 * sum(GROUP_SIZES) * 4096**2,
        small={"sizes": (70, 0, 64, 5), "N": 136, "K": 72},
    ),
    product(
        "w4a16-16",
        "W4A16 GEMM",
        "gemm_w4a16",
        *(16, 8192, 8192),
        tiles(GEMM, (16, 64, 128, 2, 128), (16, 64, 128, 4, 128), (16, 128, 128, 3, 256)),
        small=(9, 136, 256),
        work=8192**2 // 2,
        unit="TB/s",
    ),
    product(
        "w4a16-4096",
        "W4A16 GEMM",
        "gemm_w4a16",
        *(4096, 4096, 4096),
        tiles(GEMM, (128, 128, 128, 2, 256), (256, 128, 64, 3, 256), (128, 64, 128, 2, 128)),
        small=(150, 136, 256),
    ),
    Row(
        "gemv",
        "GEMV",
        "gemv",
        {"N": 16384, "K": 8192},
        tiles("rows", (2,), (4,), (8,)),
        work=2 * 16384 * 8192,
        small={"N": 15, "K": 1000},
        unit="TB/s",
    ),
    Row(
        "convolution",
        "convolution",
        "convolution",
        {"batch": 128, "height": 64, "width": 64, "channels": 128, "filters": 128},
        tiles(GEMM, (64, 128, 32, 3, 256), DEEP, (256, 128, 64, 3, 256)),
        work=2 * 128 * 64 * 64 * 9 * 128 * 128,
        small={"batch": 2, "height": 7, "width": 10, "channels": 64, "filters": 72},
    ),
    attention("attention-1-stage", False, SIMPLE, PIPELINED, HALF),
    attention("attention-2-stages", False, PIPELINED, SIMPLE, HALF),
    attention("causal-1-stage", True, SIMPLE, PIPELINED, HALF),
    attention("causal-2-stages", True, PIPELINED, SIMPLE, HALF),
    Row(
        "attention-backward",
        "attention backward",
        "attention:backward",
        {"batch": 8, "seq": 1024, "heads": 32, "dim": 64, "causal": False},
        tiles(ATTENTION, (64, 64, 2, 128), (64, 128, 2, 256), (128, 128, 2, 256)),
        work=10 * 8 * 32 * 1024**2 * 64,
        small={"batch": 1, "seq": 100, "heads": 2},
    ),
    Row(
        "gqa-decode",
        "GQA decode",
        "gqa_decode",
        {"batch": 8, "seq": 8192, "heads": 32, "kv_heads": 8, "dim": 128},
        tiles("splits block_N stages threads", (8, 128, 2, 128), (4, 64, 2, 128), (2, 128, 3, 128)),
        work=4 * 8 * 8192 * 8 * 128,
        small={"batch": 1, "seq": 300, "heads": 8, "kv_heads": 2},
        unit="TB/s",
    ),
    Row(
        "mla-decode",
        "MLA decode",
        "mla_decode",
        {"batch": 132, "seq": 4096, "heads": 128, "dim": 512, "rope_dim": 64},
        tiles("block_H block_N stages threads", (64, 64, 2, 256), (64, 32, 3, 256), (64, 64, 1, 256)),
        work=2 * 132 * 128 * 4096 * (2 * 512 + 64),
        small={"batch": 1, "seq": 100, "heads": 72},
    ),
    Row(
        "linear-attention",
        "linear attention",
        "linear_attention",
        {"batch": 8, "seq": 2048, "heads": 32, "dim": 128},
        tiles("chunk block_V stages threads", (64, 64, 2, 128), (64, 64, 1, 128), (64, 128, 2, 256)),
        work=8 * 8 * 2048 * 32 * 128,
        small={"batch": 1, "seq": 150, "heads": 2},
        unit="TB/s",
    ),
    Row(
        "rmsnorm",
        "RMSNorm",
        "rmsnorm",
        {"M": 20480, "N": 7168},
        ROW_WISE,
        work=4 * 20480 * 7168,
        small={"M": 5, "N": 1000},
        unit="TB/s",
    ),
    Row(
        "softmax",
        "softmax",
        "softmax",
        {"M": 16384, "N": 8192},
        ROW_WISE,
        work=4 * 16384 * 8192,
        small={"M": 5, "N": 1000},
        unit="TB/s",
    ),
    Row(
        "quantize-fp8",
        "fp8 quantisation",
        "quantize_fp8",
        {"M": 8192, "N": 8192},
        tiles("block_M threads", (8, 128), (16, 128), (32, 256)),
        work=5 * 8192**2 + 4 * 8192 * 64,
        small={"M": 21, "N": 300},
        unit="TB/s",
    ),
    Row(
        "topk-gating",
        "top-k gating",
        "topk_gating",
        {"tokens": 65536, "experts": 128, "top_k": 6},
        tiles("block_M threads", (64, 128), (128, 256), (32, 128)),
        work=65536 * (4 * 128 + 8 * 6),
        small={"tokens": 100, "experts": 60},
        unit="TB/s",
    ),
]
