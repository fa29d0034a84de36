"""Saved results as text. A ratio is the other side's time over ours, so more than 1 is in our favour."""

import collections
import statistics

from tabulate import tabulate

from bench.cases import OURS, PYTORCH, UPSTREAM, brief, spelled

MLA = "MLA decode"
COPY_BOUND = ("rmsnorm", "softmax", "quantize-fp8")


def same_source(row, side):
    """A side's time with the row's first tiles; None if it has none."""
    return row["sides"].get(side, [{}])[0].get("seconds")


def best(row, side):
    return min((record["seconds"] for record in row["sides"].get(side, ()) if "seconds" in record), default=None)


def ratio(over, under):
    return over / under if over and under else None


def speedup(row, pick, side=UPSTREAM):
    return ratio(pick(row, side), pick(row, OURS))


def mean(pairs):
    """The geometric mean of (workload, ratio) pairs, each workload weighing the same, and how many were counted."""
    workloads = collections.defaultdict(list)
    for workload, value in pairs:
        if value:
            workloads[workload].append(value)
    means = [statistics.geometric_mean(values) for values in workloads.values()]
    return statistics.geometric_mean(means) if means else None, sum(map(len, workloads.values()))


def mean_text(pairs):
    value, counted = mean(pairs)
    return _times(value) + (f" (only {counted} of {len(pairs)} rows)" if counted < len(pairs) else "")


def speedups(rows, pick, without=None):
    return [(row["workload"], speedup(row, pick)) for row in rows.values() if row["workload"] != without]


def _number(value, scale=1.0):
    if value is None:
        return "-"
    value *= scale
    return f"{value:.0f}" if value >= 100 or not value else f"{value:#.3g}".rstrip(".")


def _times(value):
    return "-" if value is None else f"{value:.2f}x"


def _table(lines, *headers):
    return tabulate(lines, headers, tablefmt="github", disable_numparse=True)


def _rate(row, seconds):
    return ratio(row["work"] / 1e12, seconds)


def _resources(record):
    """Registers, spilled bytes and KiB of shared memory: the most that any of a case's kernels takes."""
    used = record.get("resources")
    return [used["registers"], used["spilled_bytes"], f"{used['shared_bytes'] / 1024:.0f}"] if used else ["-"] * 3


def machine(facts):
    if "error" in facts:
        return facts["error"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    rates = f"cuBLAS {_number(facts['cublas_tflops'])} TFLOP/s, copy {_number(facts['copy_tbps'])} TB/s"
    dry = "\nA dry run on the CPU: its figures mean nothing." if facts["device"] == "CPU" else ""
    return f"{facts['device']}; {versions}\n{rates}{dry}"


def _rows(results):
    rows = results["rows"]
    sides = [side for side in (OURS, UPSTREAM, PYTORCH) if any(side in row["sides"] for row in rows.values())]
    columns = {
        "unit": lambda row: row["unit"],
        **{side: lambda row, side=side: _number(_rate(row, same_source(row, side))) for side in sides},
        "our best": lambda row: _number(_rate(row, best(row, OURS))),
    }
    if UPSTREAM in sides:
        columns["their best"] = lambda row: _number(_rate(row, best(row, UPSTREAM)))
        columns["same source"] = lambda row: _times(speedup(row, same_source))
        columns["best"] = lambda row: _times(speedup(row, best))
    if PYTORCH in sides:
        columns["to pytorch"] = lambda row: _times(speedup(row, same_source, PYTORCH))
    columns["regs/spills/KiB"] = lambda row: "/".join(map(str, _resources(row["sides"][OURS][0])))
    yield _table([[name, *(cell(row) for cell in columns.values())] for name, row in rows.items()], "row", *columns)
    if "beside" in results:
        yield f"The other sides' times come from an earlier run, on {results['beside']}."
    if UPSTREAM in sides:
        yield (
            f"Against upstream, geometric means: same source {mean_text(speedups(rows, same_source))}; "
            f"best against best {mean_text(speedups(rows, best))}, "
            f"without {MLA} {mean_text(speedups(rows, best, MLA))}"
        )
    yield "\n".join(_remarks(rows, results["machine"]["copy_tbps"]))


def _remarks(rows, copy):
    for name, row in rows.items():
        if "basic" in row["sides"]:
            yield f"{name}, pipelined over one stage with pointer loads: {_times(speedup(row, same_source, 'basic'))}"
        if name in COPY_BOUND:
            yield f"{name}, over the copy's bandwidth: {_times(ratio(_rate(row, same_source(row, OURS)), copy))}"
    ours = {name: row["sides"][OURS][0] for name, row in rows.items()}
    if extra := {name: record["extra_bytes"] for name, record in ours.items() if "extra_bytes" in record}:
        taken = ", ".join(f"{name} {_number(size / 1024)} KiB" for name, size in extra.items() if size)
        yield f"GPU memory beside arguments and results: {taken or 'none'}"
    spreads = {name: max(each["rounds"]) / min(each["rounds"]) for name, each in ours.items() if "seconds" in each}
    if spreads:
        widest = max(spreads, key=spreads.get)
        yield f"Widest spread between our rounds: {spreads[widest] - 1:.1%}, in {widest}"


def _host(results):
    lines = []
    for name, sides in results["host"].items():
        ours, theirs = (sides.get(side, {}).get("seconds") for side in (OURS, UPSTREAM))
        lines.append([name, _number(ours, 1e6), _number(theirs, 1e6), _times(ratio(ours, theirs))])
    yield _table(lines, "host time a call, us", OURS, UPSTREAM, "ours over theirs")


def _translation(results):
    times = results["translation"]
    if "error" not in times:
        yield (
            f"Translation: attention {_number(times['attention'], 1e3)} ms; "
            f"a body ten times longer takes {_times(times['ten_times_longer'] / times['short'])} as long"
        )


def _first_call(results):
    lines, pairs = [], []
    for name, entry in results["first_call"].items():
        ours, theirs = (entry.get(side, {}).get("seconds") for side in (OURS, UPSTREAM))
        lines.append([name, _number(ours), _number(theirs)])
        pairs.append((entry["workload"], ratio(ours, theirs)))
    yield _table(lines, "first call, s", OURS, UPSTREAM)
    if mean(pairs)[1]:
        yield f"First call, ours over upstream's, geometric mean: {mean_text(pairs)}"


def _plans(results):
    lines = []
    for shape, entries in results["plans"].items():
        fastest = min(entries, key=lambda entry: entry["record"].get("seconds", float("inf")))
        times = [entry["record"].get("seconds") for entry in (entries[0], fastest)]
        cells = [brief(entries[0]["tiles"]), _number(times[0], 1e6), brief(fastest["tiles"]), _number(times[1], 1e6)]
        lines.append([shape, *cells, len(entries), _times(ratio(*times))])
    yield _table(lines, "plan_gemm", "its tiles", "us", "fastest", "us", "plans", "its time over the fastest")


def _sweep(results):
    for name, entries in results["sweep"].items():
        own, lines = entries[0]["record"].get("seconds"), []
        for entry in sorted(entries, key=lambda entry: entry["record"].get("seconds", float("inf"))):
            seconds = entry["record"].get("seconds")
            cells = [_number(seconds, 1e6), _times(ratio(own, seconds)), *_resources(entry["record"])]
            lines.append([spelled(entry["options"]) or "(the planner's)", *cells])
        yield tabulate(lines, [name, "us", "gain", "regs", "spills", "KiB"], tablefmt="plain", disable_numparse=True)


def failures(value, path=()):
    """(where, message) for each record in the results that holds an error."""
    if isinstance(value, dict) and "error" in value:
        yield "/".join(map(str, path)), value["error"]
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from failures(item, (*path, key))


def _failures(results):
    places = collections.defaultdict(list)
    for where, message in failures(results):
        places[message].append(where.replace("/sides", "").replace("/record", ""))
    for message, wheres in places.items():
        more = f" and {len(wheres) - 3} more" if len(wheres) > 3 else ""
        yield f"FAILED {', '.join(wheres[:3])}{more}: {message}"


_SECTIONS = {
    "sweep": _sweep,
    "plans": _plans,
    "first_call": _first_call,
    "translation": _translation,
    "host": _host,
    "rows": _rows,
}


def text(results):
    """The main table comes last, where the end of a long log keeps it."""
    sections = [block for key, section in _SECTIONS.items() if key in results for block in section(results)]
    return "\n\n".join(filter(None, ["\n".join(_failures(results)), *sections, machine(results["machine"])]))
