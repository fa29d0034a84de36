"""`tl2triton run`: runs unmodified TileLang code on tl2triton."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import runpy
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from tl2triton.cli.errors import UsageError
from tl2triton.compat import install
from tl2triton.errors import CompileError, SanitizerError

_VARIABLE = "TL2TRITON_RUN"
_STARTUP = str(Path(__file__).with_name("run_startup"))


@dataclass(frozen=True)
class Session:
    """The command's options. They reach child processes through the environment and `run_startup`."""

    cpu: bool = False
    sanitize: bool = False
    emit: str | None = None

    def start(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH"))))
        if self.cpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._apply()

    @classmethod
    def resume(cls) -> None:
        if _VARIABLE in os.environ:
            cls(**json.loads(os.environ[_VARIABLE]))._apply()

    def _apply(self) -> None:
        """Loads PyTorch only where an option needs it, since every child process that is Python passes here."""
        install()
        if self.cpu:
            from tl2triton.compat import cpu

            cpu.activate()
        if self.sanitize:
            from tl2triton.runtime.kernel import Kernel

            Kernel.always_sanitize = True
        if self.emit:
            from tl2triton.cli.emit import emit_kernels

            emit_kernels(Path(self.emit))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--cpu] [--sanitize] [--emit DIR] (SCRIPT | -m MODULE) [ARGS]"
    parser.add_argument("--cpu", action="store_true", help='give CPU tensors where the code asks for "cuda"')
    parser.add_argument("--sanitize", action="store_true", help="evaluate every kernel call with checks")
    parser.add_argument("--emit", metavar="DIR", help="write each kernel that is built to DIR, as a Triton module")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def _problem(argv: list[str], is_module: bool) -> str | None:
    if not argv:
        return "give a SCRIPT or -m MODULE"
    if not is_module and os.path.isdir(argv[0]) and not Path(argv[0], "__main__.py").exists():
        return f"{argv[0]} is a folder with no __main__.py"
    if not is_module:
        return None if os.access(argv[0], os.R_OK) else f"cannot open {argv[0]}"
    package = argv[0].partition(".")[0]
    is_found = package == "tilelang" or (package and importlib.util.find_spec(package))
    return None if is_found else f"no module named {argv[0]}"


def _wanted_gpu(error: Exception) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and re.search("CUDA|NVIDIA", str(error)) and not torch.cuda.is_available())


def execute(namespace: argparse.Namespace) -> int:
    # argparse ends an option's arguments at `--`, and gives the rest to the positional.
    argv, is_module = [*(namespace.module or ()), *namespace.script], namespace.module is not None
    if argv[:1] == ["--"]:
        del argv[0]
    # As under `python`, the first place searched is the working folder for a module, and its own for a script.
    sys.path.insert(0, os.getcwd() if is_module or not argv else os.path.dirname(os.path.realpath(argv[0])))
    if problem := _problem(argv, is_module):
        raise UsageError(problem)
    sys.argv = argv
    Session(namespace.cpu, namespace.sanitize, namespace.emit and os.path.abspath(namespace.emit)).start()
    try:
        if is_module:
            runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")
    except UsageError:
        raise
    except (CompileError, SanitizerError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        if not namespace.cpu and _wanted_gpu(error):
            print("hint: with no GPU, use `tl2triton run --cpu`", file=sys.stderr)
        return 1
    return 0
