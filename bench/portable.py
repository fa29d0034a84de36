"""Times each row's portable module beside the tile back end, with and without TMA, and counts the module's lines."""

import argparse
import json
import math
import multiprocessing
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import tl2triton
from bench import cases, tasks
from bench.conformance.translations import measured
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
    return {"text": text, **measured(builds.kernels[0][1], text)}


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


def _time(row, text):
    args = cases.inputs(row, "cuda")
    functions = {side: _function(row, side, text) for side in ("portable", *PEERS)}
    cases.compare(functions["portable"](*args), cases.reference(row, args), row.tolerance)
    rounds = [{side: tasks._seconds(partial(call, *args)) for side, call in functions.items()} for _ in range(2)]
    best = {side: min(times[side] for times in rounds) for side in functions}
    uses_tma = "tma" in functions["tiles"].build().instructions
    return {"tma": uses_tma, **{side: best[side] / best["portable"] for side in PEERS}}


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
    print(
        tasks.machine(),
        "| Row | Without TMA | With TMA where it helps | Lines | Source |",
        "|---|--:|--:|--:|--:|",
        sep="\n",
    )
    for row in rows:
        result = results[row.name]
        result |= _time(row, result["text"]) if torch.cuda.is_available() else dict.fromkeys(PEERS, math.nan)
        speeds = f"{result['pointers']:.2f}× | {result['tiles']:.2f}×{'' if result.get('tma') else ' (no TMA)'}"
        print(f"| {row.name} | {speeds} | {result['module']} | {result['source']} |", flush=True)
    print(f"Median of lines over source: {statistics.median(x['module'] / x['source'] for x in results.values()):.2f}×")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
