"""Times each row's portable module beside the tile back end, with and without TMA, and counts the module's lines."""

import argparse
import json
import multiprocessing
import re
import statistics
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import tl2triton
from bench import cases, tasks
from bench.conformance.translations import count, measured
from bench.rows import ROWS
from tl2triton.export.configurations import Builds
from tl2triton.export.recipe import Recipe
from tl2triton.export.translate import translate_builds
from tl2triton.hardware.target import PORTABLE
from tl2triton.runtime.variant import load_module

PEERS = {"pointers": {"backend": "triton", "access": "pointers"}, "tiles": {"backend": "triton"}}


def _translated(row):
    tl2triton.install()
    builds = Builds(Recipe("launch", cases.example(row)[0], {**row.shape, **row.tiles[0]}, dynamic=row.dynamic), print)
    text = translate_builds([builds], PORTABLE, print, fit=True)
    kernel = builds.kernels[0][1]
    return {"text": text, "file": count(Path(kernel.program.loc.file).read_text()), **measured(kernel, text)}


def _function(row, side, text):
    if side == "portable":
        return load_module(text)["launch"]
    return cases.build(cases.Case(cases.OURS, row, row.tiles[0], PEERS[side]))


def _prepare(row, side):
    """Leaves the side's code in the caches on disk."""
    tl2triton.install()
    made = _translated(row) if side == "portable" else {}
    if torch.cuda.is_available():
        _function(row, side, made.get("text"))(*cases.inputs(row, "cuda"))
        torch.cuda.empty_cache()
    return made


def _device_seconds(call):
    """With the host's time hidden: the card waits until the host has queued every call."""
    flush, pairs = torch.empty(256 << 20, dtype=torch.uint8, device="cuda"), []
    time.sleep(0.05)
    torch.cuda._sleep(20_000_000)
    for _ in range(15):
        pairs.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        flush.zero_()
        pairs[-1][0].record()
        call()
        pairs[-1][1].record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3


def _host_microseconds(call):
    best = min(timeit.repeat(call, torch.cuda.synchronize, number=20, repeat=3))
    return best / 20 * 1e6


def _time(row, text):
    args = cases.inputs(row, "cuda")
    functions = {side: _function(row, side, text) for side in ("portable", *PEERS)}
    cases.compare(functions["portable"](*args), cases.reference(row, args), row.tolerance)
    rounds = [{side: _device_seconds(partial(call, *args)) for side, call in functions.items()} for _ in range(2)]
    best = {side: min(times[side] for times in rounds) for side in functions}
    uses_tma = "tma" in functions["tiles"].build().instructions
    host = {f"{side}_host": _host_microseconds(partial(functions[side], *args)) for side in ("portable", "tiles")}
    return {"tma": uses_tma, **host, **{side: best[side] / best["portable"] for side in PEERS}}


def main():
    parser = argparse.ArgumentParser("python -m bench.portable", description=__doc__)
    parser.add_argument("-k", "--only", type=re.compile, default="", metavar="REGEX", help="the rows to run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures and the modules")
    options = parser.parse_args()
    rows = [row for row in ROWS if options.only.search(row.name)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {(row.name, side): pool.submit(_prepare, row, side) for side in ("portable", *PEERS) for row in rows}
        prepared = {key: job.result() for key, job in jobs.items()}
    tl2triton.install()
    results = {row.name: prepared[row.name, "portable"] for row in rows}
    print(tasks.machine())
    print("| Row | To pointers | To the tile back end | Host µs, module and JIT | Lines of module, function and file |")
    print("|---|--:|--:|--:|--:|")
    for row in rows:
        result, times = results[row.name], "- | - | -"
        if torch.cuda.is_available():
            result |= _time(row, result["text"])
            times = f"{result['pointers']:.2f}× | {result['tiles']:.2f}×{' (TMA)' * result['tma']} | "
            times += f"{result['portable_host']:.0f}, {result['tiles_host']:.0f}"
        print(f"| {row.name} | {times} | {result['module']}, {result['source']}, {result['file']} |", flush=True)
    for part in ("source", "file"):
        ratios = sorted(result["module"] / result[part] for result in results.values())
        print(
            f"Lines over the {part}'s: {ratios[0]:.2f}× to {ratios[-1]:.2f}×, median {statistics.median(ratios):.2f}×"
        )
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
