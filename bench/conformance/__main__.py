"""Runs outside TileLang test suites, unmodified, on tl2triton, and prints the score.

LIST is a file with one `path/to/test_file.py::function` a line, relative to ROOT. A function passes when its first,
middle and last parameter sets pass. docs/compatibility.md has the method.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import math
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from bench import suites
from bench.conformance import results
from bench.conformance.results import Result

STAGES = {
    "run": "run the tests: on the GPU, or with none in Triton's interpreter",
    "reference": "run them on the CPU, with the reference evaluator in place of generated code",
    "build": "only build each kernel's tile IR",
    "lower": "also generate its Triton source",
    "compile": "also compile that for sm_90",
    "time": "run the last parameter set, and time each kernel call; one side of `python -m bench.suites`",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.conformance", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs=2, action="append", default=[], type=Path, metavar=("ROOT", "LIST"))
    add("--corpus", type=Path, metavar="DIR", help="add the open suites, from where bench/suites/fetch.sh put them")
    add("--upstream", type=Path, metavar="SITE", help="run on the tilelang package in this folder instead")
    add("--stage", choices=STAGES, default="run", help="; ".join(f"{name}: {what}" for name, what in STAGES.items()))
    add("--skip-text", action="store_true", help="set aside the statements that inspect generated text or TVM's IR")
    add("--translate", action="store_true", help="call tile programs through portable modules, and count their lines")
    add("-k", "--only", type=re.compile, default="", metavar="REGEX", help="run only the listed functions that match")
    add("-j", "--workers", type=int, default=max(1, (os.cpu_count() or 1) - 2))
    add("--timeout", type=float, default=300, help="seconds for one test function")
    add("--deadline", type=float, default=math.inf, help="seconds after which to stop and report what finished")
    add("--out", type=Path, metavar="DIR", help="write results as they come, and each miss's traceback and kernels")
    add("--keep-all", action="store_true", help="write the kernels of the tests that pass to DIR too")
    add("--misses", type=Path, metavar="DIR", help="keep the passes of an earlier run, and run only the rest")
    add("--durations", type=Path, metavar="DIR", help="start the tests that were slowest in an earlier run first")
    add("-v", "--verbose", action="store_true", help="print each miss with its traceback as it arrives")
    options = parser.parse_args()
    options.suite += suites.open_suites(options.corpus) if options.corpus else []
    options.libraries = suites.libraries(options.corpus) if options.corpus else []
    if not options.suite:
        parser.error("give --suite or --corpus")
    if (options.stage == "time" or options.translate) and not options.out:
        parser.error("--stage time and --translate need --out")
    if options.stage == "time" and options.skip_text:
        parser.error("--stage time has no --skip-text")
    if options.upstream and options.stage not in ("run", "time"):
        parser.error(f"--upstream has no stage {options.stage}")
    paths = [*(path for suite in options.suite for path in suite), options.misses, options.durations]
    paths += [*options.libraries, options.upstream and options.upstream / "tilelang"]
    if missing := [path for path in paths if path and not path.exists()]:
        parser.error(f"cannot open {missing[0]}")
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    return options


def preload(stage: str) -> None:
    """Imports what every worker needs, once, before they fork. Nothing here may start CUDA."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("TILELANG_CACHE_DIR", os.path.join(tempfile.gettempdir(), "tilelang-suite-files"))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    if stage not in ("run", "time"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in ("bench.conformance.pool", "tl2triton.language", "torch._dynamo", "torch.testing"):
        importlib.import_module(name)
    with contextlib.suppress(ImportError, AttributeError):  # Hashes all of Triton, once for each process.
        importlib.import_module("triton.runtime.cache").triton_key()
    gc.freeze()


def record(result: Result, options: argparse.Namespace) -> None:
    miss = f"{result.outcome}: {result.test}\n{result.traceback or result.reason}\n"
    if options.out:
        results.append(options.out, [result])
    if options.out and result.outcome != "passed":
        (options.out / result.slug).mkdir(exist_ok=True)
        (options.out / result.slug / "traceback.txt").write_text(miss)
    if options.verbose and result.outcome != "passed":
        print(miss, flush=True)


def main() -> int:
    start, options = time.monotonic(), parse()
    tasks = [
        Result(listing.stem, test)
        for _, listing in options.suite
        for test in map(str.strip, listing.read_text().splitlines())
        if test and not test.startswith("#") and options.only.search(test)
    ]
    earlier = results.load(options.misses)
    kept = {key: old for key, old in earlier.items() if old.outcome == "passed"}
    found = {task.key: kept.get(task.key, task) for task in tasks}
    seconds = {key: old.seconds for key, old in {**earlier, **results.load(options.durations)}.items()}
    todo = sorted((task for task in tasks if task.key not in kept), key=lambda task: -seconds.get(task.key, math.inf))
    if options.out:
        options.out = options.out.resolve()
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / results.FILE).unlink(missing_ok=True)
        results.append(options.out, kept.values())

    preload(options.stage)
    from bench.conformance.pool import Settings, run_all

    roots = {listing.stem: str(root.resolve()) for root, listing in options.suite}
    sys.path += [str(folder.resolve()) for folder in options.libraries]
    upstream = options.upstream and options.upstream.resolve()
    settings = Settings(
        roots, options.stage, options.out, options.keep_all, upstream, options.skip_text, options.translate
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        for result in run_all(todo, settings, options.workers, options.timeout, start + options.deadline):
            found[result.key] = result
            record(result, options)
    score = results.report(list(found.values()), options.stage)
    if options.translate:
        from bench.conformance import translations

        score += f"\n\n{translations.summary(options.out / 'translations')}"
    if options.out:
        (options.out / "score.md").write_text(score + "\n")
    print(f"{score}\n\n{len(todo)} functions in {time.monotonic() - start:.0f} s")
    return int(any(result.outcome not in ("passed", "refused") for result in found.values()))


if __name__ == "__main__":
    sys.exit(main())
