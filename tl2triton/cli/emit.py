"""`run --emit DIR`: writes each kernel that a script builds as a Triton module."""

from __future__ import annotations

import hashlib
from pathlib import Path

from tl2triton.cli.errors import UsageError
from tl2triton.cli.output import write
from tl2triton.codegen.names import Names
from tl2triton.export.translate import translate
from tl2triton.hardware.device import current_target
from tl2triton.runtime.kernel import OBSERVERS, Kernel
from tl2triton.toolchain.compiler import can_compile


def emit_kernels(folder: Path) -> None:
    """A file is named by its source file, its kernel and its text, so runs and processes agree on the names."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error

    def emit(kernel: Kernel) -> None:
        program = kernel.program
        text = translate([kernel], current_target(), [program.name], fit=can_compile())
        stem = Names().fresh(f"{Path(program.loc.file).stem}_{program.name}" if program.loc else program.name, jit=True)
        write(text, folder / f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:8]}.py")

    OBSERVERS.append(emit)
