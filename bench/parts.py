"""The parts of a run. Each adds its own key to the session's results."""

import dataclasses
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor

from bench import tasks
from bench.cases import OURS, PYTORCH, UPSTREAM, Case
from bench.pytorch import NEED_CUBLAS, PEERS
from bench.rows import DEEP, GEMM, ROW_WISE, Row, product, tiles
from bench.workers import Worker
from tl2triton.backends.tile.plan_gemm import gemm_plans

BASIC_ROW = "gemm-4096"
BASIC = {"schedule": "literal", "num_stages": 1, "fuse_steps": 1, "persistent": False, "access": "pointers"}
HOST_ROWS = [
    Row("small RMSNorm", "", "rmsnorm", {"M": 16, "N": 1024}, ROW_WISE, 0),
    product("small TMA GEMM", "", "gemm", 256, 256, 256, tiles(GEMM, DEEP)),
]
PLAN_SHAPES = [
    # The cost model's constants were fitted on these,
    (128, 128, 128),
    (512, 512, 512),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (1, 8192, 4096),
    (16, 4096, 4096),
    (128, 8192, 2048),
    (4096, 64, 4096),
    (8192, 4096, 128),
    (256, 256, 8192),
    (3000, 5120, 1024),
    # and not on these.
    (32, 11008, 4096),
    (384, 768, 3072),
    (1536, 1536, 512),
    (2048, 128, 7168),
    (777, 2304, 768),
    (6144, 3072, 2048),
]
CACHES = ("TL2TRITON_CACHE_DIR", "TRITON_CACHE_DIR", "TILELANG_CACHE_DIR")


def _compilers(session):
    return [OURS, UPSTREAM] if session.settings.upstream else [OURS]


def rows(session):
    """Every row with each of its tile configurations, on each side."""
    settings, cases = session.settings, []
    session.results["rows"] = {}
    for row in settings.rows:
        configurations = row.tiles[: 1 if settings.first_tiles else None]
        sides = {side: [Case(side, row, each) for each in configurations] for side in _compilers(session)}
        if row.example in PEERS and not settings.ours_only and not (settings.dry and row.example in NEED_CUBLAS):
            sides[PYTORCH] = [Case(PYTORCH, row)]
        if row.name == BASIC_ROW:
            sides["basic"] = [Case(OURS, row, row.tiles[0], BASIC)]
        cases += [case for group in sides.values() for case in group]
        session.results["rows"][row.name] = {
            **{field: getattr(row, field) for field in ("workload", "shape", "work", "unit")},
            "tiles": configurations,
            "sides": {side: [session.records[case] for case in group] for side, group in sides.items()},
        }
    session.prepare(cases)
    session.time(cases, settings.rounds, settings.milliseconds)


def host(session):
    """The host's time for a call of a small kernel."""
    cases = [Case(side, row, row.tiles[0]) for row in HOST_ROWS for side in _compilers(session)]
    session.prepare(cases)
    session.results["host"] = {row.name: {} for row in HOST_ROWS}
    for case in cases:
        record = session.records[case]
        if session.sound(case):
            record.update(session.workers[case.side].call(tasks.host_time, case))
        session.results["host"][case.row.name][case.side] = record


def translation(session):
    """Our own time from TileLang to Triton source, with no cache."""
    with Worker(OURS, session.settings, {"TL2TRITON_DISABLE_CACHE": "1"}) as worker:
        session.results["translation"] = worker.call(tasks.translation_time)


def first_call(session):
    """Each row's first call, in a new process with empty cache folders of its own."""

    def measure(case):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            empty = {name: f"{folder}/{name}" for name in CACHES}
            with Worker(case.side, session.settings, empty) as worker:
                return worker.call(tasks.first_call, case)

    slowest_first = reversed(_compilers(session))
    cases = [Case(side, row, row.tiles[0]) for side in slowest_first for row in session.settings.rows]
    session.results["first_call"] = {row.name: {"workload": row.workload} for row in session.settings.rows}
    with ThreadPoolExecutor(session.settings.jobs) as threads:
        for case, reply in zip(cases, threads.map(measure, cases), strict=True):
            session.results["first_call"][case.row.name][case.side] = reply


def plans(session):
    """Every plan that `plan_gemm` weighs, its own choice first. Sizes are dynamic, so that shapes share kernels."""
    settings, cases = session.settings, []
    session.results["plans"] = {}
    for shape in PLAN_SHAPES[: 1 if settings.dry else None]:
        row = product("x".join(map(str, shape)), "", "gemm", *shape, [], dynamic=("M", "N", "K"))
        entries = session.results["plans"][row.name] = []
        for plan in gemm_plans(*shape, arch=session.results["machine"]["arch"])[: 2 if settings.dry else None]:
            cases.append(Case(OURS, row, plan.tiles, {"schedule": "literal", "access": plan.options.access}))
            entries.append({"tiles": plan.tiles, "model_us": plan.microseconds, "record": session.records[cases[-1]]})
    session.prepare(cases)
    session.time(cases, min(settings.rounds, 2), settings.milliseconds / 8)


def sweep(session):
    """Our side of each row's first tiles under other options, the planner's own choice first."""
    settings, cases = session.settings, []
    session.results["sweep"] = {}
    for row in settings.rows:
        own = Case(OURS, row, row.tiles[0])
        if settings.sweep:
            variants = [each for rows, listed in settings.sweep.items() if re.search(rows, row.name) for each in listed]
        else:  # if this fails, so does the row's own case, which then shows why
            variants = session.workers[OURS].call(tasks.candidates, own).get("options", [])
        group = list(dict.fromkeys(dataclasses.replace(own, options=options) for options in ({}, *variants)))
        session.results["sweep"][row.name] = [{"options": c.options, "record": session.records[c]} for c in group]
        cases += group
    session.prepare(cases)
    session.time(cases, settings.rounds, settings.milliseconds)


PARTS = {"rows": rows, "host": host, "translation": translation, "first-call": first_call, "plans": plans}
