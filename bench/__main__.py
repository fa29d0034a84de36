"""Checks and times the examples on tl2triton, beside upstream TileLang on the same source and beside PyTorch.

    python -m bench --upstream SITE --chart chart.svg     everything
    python -m bench --ours-only -k 'gemm|softmax'         our side of some rows
    python -m bench --sweep -k attention                  our side under each of the planner's schedules
    python -m bench --show results.json --chart chart.svg  saved results again

SITE is a folder made by `pip install --target SITE tilelang==0.1.16`. The exit status is 1 if anything failed.
"""

import argparse
import dataclasses
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from bench import parts, report, tasks
from bench.cases import OURS, PYTORCH, UPSTREAM, shrunk
from bench.rows import ROWS
from bench.session import Session
from tl2triton.passes.context import Options


def _rows(pattern):
    try:
        rows = [row for row in ROWS if re.search(pattern, row.name)]
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{pattern!r} is no regular expression: {error}") from None
    if not rows:
        raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join(row.name for row in ROWS)}")
    return rows


def _upstream(folder):
    if not Path(folder, "tilelang", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{folder} holds no tilelang package")
    return os.path.abspath(folder)


def _json(text):
    """JSON given in place, or in a file."""
    try:
        return json.loads(text if text.lstrip().startswith(("[", "{")) else Path(text).read_text())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error}") from None


def _results(path):
    results = _json(path)
    if not isinstance(results, dict) or "machine" not in results:
        raise argparse.ArgumentTypeError(f"{path} holds no results of this benchmark")
    return results


def _variants(text):
    """{rows' pattern: [options, ...]}; a plain list is for every row."""
    given = _json(text)
    variants = given if isinstance(given, dict) else {"": given}
    fields = [field.name for field in dataclasses.fields(Options)]
    for pattern, listed in variants.items():
        _rows(pattern)
        if not isinstance(listed, list) or not all(isinstance(x, dict) and set(x) <= set(fields) for x in listed):
            raise argparse.ArgumentTypeError(f"expected a list of objects with keys among {', '.join(fields)}")
    return variants


def _positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def parse(argv):
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    mode("--upstream", type=_upstream, metavar="SITE", help="the folder that holds upstream's tilelang package")
    mode("--ours-only", action="store_true", help="time only our side, and by default only the rows")
    mode(
        "--sweep",
        nargs="?",
        const={},
        type=_variants,
        metavar="JSON",
        help='time each row under the planner\'s schedules, or under these: [{"num_warps": 8}, ...], '
        '{"REGEX": [...], ...}, or a file with either',
    )
    mode("--show", type=_results, metavar="JSON", help="measure nothing; report saved results")
    add("-k", "--rows", type=_rows, default=ROWS, metavar="REGEX", help="only the rows whose names match")
    add("--parts", nargs="+", choices=parts.PARTS, help="what to measure; by default everything")
    add("--first-tiles", action="store_true", help="only each row's first tiles, so no best against best")
    add("--beside", type=_results, metavar="JSON", help="take the sides that this run lacks from saved results")
    add("--json", type=Path, default=Path("build/bench.json"), help="saved as the run goes, with a .log beside it")
    add("--chart", type=Path, metavar="FILE", help="draw the chart, as .svg or .png")
    add("--rounds", type=_positive, default=3)
    add("--milliseconds", type=_positive, default=20, help="spent on a case in each round")
    add("-j", "--jobs", type=_positive, default=max(1, len(os.sched_getaffinity(0)) - 2), help="compiles at once")
    add("--timeout", type=_positive, default=45, help="seconds for one step of ours; other sides get three times that")
    add("--least-tflops", type=float, default=0, help="stop if cuBLAS is slower: the card is throttled or shared")
    add("--dry", action="store_true", help="try the benchmark itself, on the CPU at tiny sizes")
    settings = parser.parse_args(argv)
    settings.log = str(settings.json.with_suffix(".log"))
    if settings.dry:
        settings.rows = [shrunk(row) for row in settings.rows]
    return settings


def _chosen_parts(settings):
    if settings.sweep is not None:
        return {"sweep": parts.sweep}
    return {name: parts.PARTS[name] for name in settings.parts or (["rows"] if settings.ours_only else parts.PARTS)}


def _look_at_machine(session):
    settings = session.settings
    machine = session.results["machine"] = session.workers[PYTORCH].call(tasks.machine)
    session.say(report.machine(machine))
    if "error" in machine:
        sys.exit(f"The benchmark cannot start; {settings.log} has the traceback.")
    if machine["device"] == "CPU" and not settings.dry:
        sys.exit("There is no GPU. --dry tries the benchmark on the CPU.")
    if machine["cublas_tflops"] < settings.least_tflops:
        sys.exit(f"cuBLAS is under {settings.least_tflops:g} TFLOP/s, so this card is unfit for timing.")


def measure(settings):
    if settings.dry:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    settings.json.parent.mkdir(parents=True, exist_ok=True)
    Path(settings.log).write_text("")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, Session(settings) as session:
        os.environ["TL2TRITON_CACHE_DIR"] = cache  # nothing from an older state of the compiler may be timed
        _look_at_machine(session)
        for name, part in _chosen_parts(settings).items():
            part(session)
            if settings.upstream and (found := session.workers[UPSTREAM].call(tasks.version).get("version")):
                session.results["machine"]["versions"]["upstream TileLang"] = found
            session.save()
            session.say(f"{name}: done")
        return session.results


def borrow(results, earlier):
    """Adds to each row the other sides' records from an earlier run."""
    results["beside"] = earlier["machine"]["device"]
    for name, row in results.get("rows", {}).items():
        for side, records in earlier.get("rows", {}).get(name, {}).get("sides", {}).items():
            if side in (UPSTREAM, PYTORCH):
                row["sides"].setdefault(side, records[: len(row["sides"][OURS])])


def main(argv=None):
    settings = parse(argv)
    results = settings.show or measure(settings)
    if settings.beside:
        borrow(results, settings.beside)
    print(report.text(results), flush=True)
    if settings.chart:
        if not any(UPSTREAM in row["sides"] for row in results.get("rows", {}).values()):
            sys.exit("The chart needs rows that were timed beside upstream.")
        from bench import chart

        chart.draw(results, settings.chart)
    return int(any(report.failures(results)))


if __name__ == "__main__":
    sys.exit(main())
