"""Runs many random programs, as PTX or on the GPU if there is one, and saves those that fail."""

import argparse
import collections
import gc
import multiprocessing
import os
import random
import re
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.fuzz import damage, indices, judge, pipelines, products, programs, reductions, roles, streams
from tests.fuzz.shrink import shrink
from tl2triton.passes.context import BACKENDS

GENERATORS = {
    "general": programs.program,
    "streams": streams.program,
    "products": products.program,
    "indices": indices.program,
    "reductions": reductions.program,
    "roles": roles.program,
    "pipelines": pipelines.program,
}
MIX = (*("general", "products", "indices", "general", "reductions", "indices", "reductions", "streams") * 3, "roles")
"""Seeds take these generators in turn. A program with roles takes ten times as long as the others."""


def source_of(seed, options):
    generator = random.Random(seed)
    source = GENERATORS[options.only[seed % len(options.only)]](generator)
    return damage.damaged(source, generator) if options.damage else source


def attempt(source, options):
    """(verdict, None), or (what tells this failure from others, its whole text)."""
    try:
        judge_one = judge.judge_damaged if options.damage else judge.judge_valid
        return judge_one(source, options.compile, options.on), None
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        gist = re.sub(r"\S*\d\S*", "_", str(error).partition("\n")[0])[:80]
        return f"{type(error).__name__} in {frame.name}: {gist}", "".join(traceback.format_exception(error, limit=-4))


def _serve(connection, options):
    gc.freeze()
    while True:
        connection.send(attempt(connection.recv(), options))


class Worker:
    """A process that judges programs. It is replaced after a crash, a hang, or a failure that may spoil its GPU."""

    def __init__(self, options):
        self.options, self.process = options, None

    def attempt(self, source):
        if self.process is None:
            context = multiprocessing.get_context("forkserver")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, self.options), daemon=True)
            self.process.start()
            theirs.close()
        self.connection.send(source)
        try:
            if self.connection.poll(self.options.timeout):
                verdict, text = self.connection.recv()
                if text and self.options.on == "gpu":
                    self.stop()
                return verdict, text
            verdict = "the process hangs"
        except EOFError:
            verdict = "the process dies"
        self.stop()
        return verdict, verdict

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
            self.process = None


def _families(text):
    names = text.split(",")
    if unknown := [name for name in names if name not in GENERATORS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(GENERATORS)}")
    return names


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("programs", nargs="+", help="how many programs, or the files of saved ones")
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed; the others count up")
    parser.add_argument("--only", type=_families, default=MIX, help=f"some of {','.join(GENERATORS)}, taken in turn")
    parser.add_argument("--on", choices=judge.RUNNERS, default=judge.RUNNER, help="what runs the generated code")
    parser.add_argument("--backend", choices=BACKENDS, help="set TL2TRITON_BACKEND")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start nothing new after this long")
    parser.add_argument("--timeout", type=float, default=120, help="the seconds that one program may take")
    parser.add_argument("--damage", action="store_true", help="damage each program first")
    parser.add_argument("--compile", action="store_true", help="with no GPU, also assemble each for one")
    parser.add_argument("--shrink", type=int, default=0, help="shorten and print this many of each distinct failure")
    parser.add_argument("--save", type=Path, help="a folder for the failing programs")
    return parser.parse_args()


def _sources(options):
    if not options.programs[0].isdigit():
        return [(Path(name).stem, Path(name).read_text()) for name in options.programs]
    seeds = range(options.seed, options.seed + int(options.programs[0]))
    return [(f"{'damaged' if options.damage else 'valid'}_{seed}", seed) for seed in seeds]


def main():
    options = _arguments()
    if options.backend:
        os.environ["TL2TRITON_BACKEND"] = options.backend
    multiprocessing.set_forkserver_preload(["torch", "tests.fuzz.judge", "tl2triton.language"])
    deadline, pending, verdicts = time.monotonic() + options.seconds, iter(_sources(options)), collections.Counter()

    def work(worker):
        while time.monotonic() < deadline and (item := next(pending, None)):
            name, source = item[0], source_of(item[1], options) if isinstance(item[1], int) else item[1]
            verdict, text = worker.attempt(source)
            verdicts.update([verdict])
            if text:
                report(worker, name, source, verdict, text)
        worker.stop()

    def report(worker, name, source, verdict, text):
        print(f"{name}: {verdict}", flush=True)
        if verdicts[verdict] <= options.shrink:
            source = shrink(source, lambda short: time.monotonic() < deadline and worker.attempt(short)[0] == verdict)
            text = worker.attempt(source)[1] or text
            print(source, text, sep="\n", flush=True)
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{name}.py").write_text(source)
            (options.save / f"{name}.txt").write_text(text)

    with ThreadPoolExecutor(options.jobs) as threads:
        list(threads.map(work, [Worker(options) for _ in range(options.jobs)]))
    print(f"{verdicts.total()} programs on {options.on}")
    for verdict, count in verdicts.most_common():
        print(f"{count:6}  {verdict}")
    return not verdicts.keys() <= set(judge.VERDICTS)
