"""The `tl2triton` command. Torch and Triton load only once a command needs them, so that `--help` is quick."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from tl2triton.cli import flags, run, shipping_flags
from tl2triton.cli.errors import UsageError
from tl2triton.errors import CompileError, SanitizerError
from tl2triton.hardware.target import TARGETS
from tl2triton.version import __version__


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tl2triton", description="Compiles TileLang programs to Triton.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, default_arch: str | None, action: str = "store") -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        made.add_argument(
            "source", metavar="FILE[:NAME]", help="a file or dotted module; every kernel in it, or the one named"
        )
        made.add_argument(
            "-D",
            dest="values",
            action="append",
            default=[],
            metavar="name=value",
            help="a value that a kernel is built with: a literal, an expression such as T.float16, else a string",
        )
        choices = f"{', '.join(TARGETS)} ({f'default: {default_arch}' if default_arch else 'may repeat'})"
        made.add_argument("--arch", action=action, required=not default_arch, metavar="A", help=choices)
        made.add_argument(
            "--backend", choices=("auto", "triton", "gluon"), help="forces one (default: auto; triton for translate)"
        )
        return made

    here = "this machine's GPU, else portable"
    flags.of_translate(command("translate", "write kernels as a module that needs only torch and triton", here))
    run.configure(commands.add_parser("run", help="run unmodified TileLang code on tl2triton"))
    command("check", "compile kernels, with or without a GPU, and list what they use", "sm_90; may repeat", "append")
    explain = command("explain", "show the source beside the Triton it became, with each decision", here)
    explain.add_argument("--html", metavar="OUT", help="write a self-contained page instead of text")
    build = command("build", "compile kernels into the cache, for GPUs that need not be here", None, "append")
    shipping_flags.of_build(build)
    shipping_flags.of_cache(commands.add_parser("cache", help="show, prune, clear, export or import the cache"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a program that does not compile, 2 for a wrong command line."""
    namespace = _parser().parse_args(argv)
    try:
        if namespace.command == "run":
            return run.execute(namespace)
        home = "commands" if namespace.command in ("translate", "check", "explain") else namespace.command
        status = getattr(importlib.import_module(f"tl2triton.cli.{home}"), namespace.command)(namespace)
        sys.stdout.flush()
    except UsageError as error:
        print(f"tl2triton {namespace.command}: {error}", file=sys.stderr)
        return 2
    except (CompileError, SanitizerError) as error:
        print(error, file=sys.stderr)
        return 1
    except ImportError as error:
        if error.name != "triton":
            raise
        print(f"tl2triton: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status
