"""Runs the open suites on tl2triton and on upstream TileLang, times every kernel that they call, and compares results.

    bench/suites/fetch.sh build/corpus
    pip install --target build/upstream tilelang==0.1.16
    python -m bench.suites --upstream build/upstream --corpus build/corpus --out build/suites
    python -m bench.suites --show build/suites --chart suites.png
    python -m bench.suites --against build/suites --corpus build/corpus --out build/again

Other options go to `python -m bench.conformance`, which runs each side: -k, --suite, --timeout, --deadline, --keep-all.
The exit status is 1 if a result differs, or if a test passes only on upstream. docs/performance.md has the method.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import triton

import tl2triton
from bench.conformance import results
from bench.suites import report

OURS, UPSTREAM, MACHINE = "tl2triton", "upstream", "machine.txt"
OUR_SHARE = 0.35
"""Of the processes. Upstream takes longer to compile."""
SETTING = re.compile(r"beside TileLang (?P<upstream>.*), on (?P<card>.*) with torch")


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        "python -m bench.suites", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    mode("--upstream", type=Path, metavar="SITE", help="the folder that holds upstream's tilelang package")
    mode("--against", type=Path, metavar="DIR", help="run only tl2triton, and take upstream's records from this run")
    mode("--show", type=Path, nargs="+", metavar="DIR", help="measure nothing; report one run, or its parts")
    add("--out", type=Path, default=Path("build/suites"), metavar="DIR", help="for each side's results, and report.md")
    add("--chart", type=Path, metavar="FILE", help="draw every kernel's ratio, as .png or .svg")
    add("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes, on both sides together")
    add("--dry", action="store_true", help="try the benchmark itself, on the CPU")
    options, rest = parser.parse_known_args(argv)
    if options.show and rest:
        parser.error(f"--show takes no {rest[0]}")
    if options.chart and (options.chart.suffix not in (".png", ".svg") or not options.chart.parent.is_dir()):
        parser.error("--chart takes a .png or .svg file in a folder that exists")
    for folder in options.show or filter(None, [options.against]):
        if not (folder / MACHINE).is_file():
            parser.error(f"{folder} holds no results of this benchmark")
    if len({(folder / MACHINE).read_text() for folder in options.show or ()}) > 1:
        parser.error("these runs are of different machines or versions")
    if options.upstream and not (options.upstream / "tilelang" / "__init__.py").is_file():
        parser.error(f"{options.upstream} holds no tilelang package")
    if options.against and options.against.resolve() == options.out.resolve():
        parser.error("--out would overwrite the run of --against")
    if not (options.show or options.dry or torch.cuda.is_available()):
        parser.error("there is no GPU; --dry tries the benchmark on the CPU")
    if options.against and (earlier := setting(options.against)["card"]) != card(options):
        parser.error(f"{options.against} was timed on {earlier.partition(',')[0]}, and this is another")
    return options, rest


def setting(folder: Path) -> dict[str, str]:
    """Upstream's version and the card, in a finished run."""
    found = SETTING.search((folder / MACHINE).read_text())
    return found.groupdict() if found else sys.exit(f"{folder / MACHINE} is damaged.")


def card(options: argparse.Namespace) -> str:
    return "the CPU, where the figures mean nothing," if options.dry else f"an {torch.cuda.get_device_name()}"


def machine(options: argparse.Namespace) -> str:
    if options.against:
        upstream, remark = setting(options.against)["upstream"], " Upstream's times are those of an earlier run."
    else:
        found = importlib.metadata.distributions(name="tilelang", path=[str(options.upstream)])
        upstream, remark = next((distribution.version for distribution in found), "of unknown version"), ""
    return (
        f"tl2triton {tl2triton.__version__} beside TileLang {upstream}, on {card(options)} "
        f"with torch {torch.__version__} and Triton {triton.__version__}.{remark}"
    )


def measure(options: argparse.Namespace, rest: Sequence[str]) -> None:
    """Runs both sides at once, or ours alone. They compile side by side, and take turns to time."""
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / MACHINE).unlink(missing_ok=True)
    ours = max(1, round(options.jobs * OUR_SHARE))
    sides = {OURS: [f"-j{ours}"], UPSTREAM: [f"-j{max(1, options.jobs - ours)}", "--upstream", options.upstream]}
    if options.against:
        sides = {OURS: [f"-j{options.jobs}"]}
    command = [sys.executable, "-m", "bench.conformance", "--stage", "time", *rest]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        environment = {**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        environment |= {f"{name}_CACHE_DIR": f"{cache}/{name}" for name in ("TL2TRITON", "TILELANG")}
        environment |= {"CUDA_VISIBLE_DEVICES": ""} if options.dry else {}
        running = []
        for side, flags in sides.items():
            (options.out / side / "score.md").unlink(missing_ok=True)
            flags += ["--out", options.out / side]
            running.append(subprocess.Popen([*command, *flags], env=environment, stdout=subprocess.DEVNULL))
        for process in running:
            process.wait()
    if stopped := [side for side in sides if not (options.out / side / "score.md").exists()]:
        sys.exit(f"The run did not finish on {' or '.join(stopped)}.")
    if options.against:
        borrow(options.against, options.out)
    (options.out / MACHINE).write_text(machine(options))


def borrow(earlier: Path, out: Path) -> None:
    """Copies upstream's records of the tests that our side ran."""
    ran = results.load(out / OURS)
    records = [result for key, result in results.load(earlier / UPSTREAM).items() if key in ran]
    (out / UPSTREAM).mkdir(exist_ok=True)
    (out / UPSTREAM / results.FILE).unlink(missing_ok=True)
    results.append(out / UPSTREAM, records)


def main(argv: Sequence[str] | None = None) -> int:
    options, rest = parse(argv)
    if not options.show:
        measure(options, rest)
    folders = options.show or [options.out]
    ours, theirs = (
        {key: result for folder in folders for key, result in results.load(folder / side).items()}
        for side in (OURS, UPSTREAM)
    )
    found = report.suites(ours, theirs)
    text = report.text((folders[0] / MACHINE).read_text(), found)
    if not options.show:
        (options.out / "report.md").write_text(text)
    print(text, end="")
    is_timed = any(suite.rows for suite in found)
    if options.chart:
        if not is_timed:
            sys.exit("The chart needs kernels that were timed on both sides.")
        from bench.suites import chart

        where = setting(folders[0])
        chart.draw(found, where["upstream"], where["card"].partition(",")[0], options.chart)
    return int(any(suite.faults for suite in found) or not is_timed)


if __name__ == "__main__":
    sys.exit(main())
