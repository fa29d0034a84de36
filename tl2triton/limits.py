"""Hard limits on a program. Each is far above real use; passing one is a quick, located refusal."""

MAX_STATEMENTS = 100_000
"""Statements in one program, after build-time loops and macros are expanded."""

MAX_EXPRESSION_NODES = 100_000
"""Operations, written out, in an expression that no statement can be put before: a size, a grid or a layout."""

MAX_MACRO_DEPTH = 64
"""Nested macro calls."""

MAX_LOOP_DEPTH = 18
"""Nested serial loops in the generated code. Python allows 20."""

MAX_BRANCH_DEPTH = 50
"""Nested branches and loops in the generated code."""

MAX_TILE_ELEMENTS = 1 << 20
"""Elements in one on-chip buffer or tile operation, after padding. Triton has the same limit."""

MAX_SCRATCH_BYTES = 8 << 20
"""Global scratch for one program."""

MAX_C_ELEMENTS = 2048
"""Elements of a local array that a call into C can reach."""

MAX_CLUSTER = 16
"""Blocks in a cluster, as in CUDA."""

MAX_THREADS = 1024
"""Threads in a block, as in CUDA."""
