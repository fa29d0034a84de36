"""Takes cases through compiling, checking and timing, and keeps a record of each.

Many workers compile at once, into the caches on disk. Then one worker for each side loads, checks and times the
kernels, so that the card holds few copies of the inputs and runs one thing at a time.
"""

import collections
import contextlib
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from bench import tasks
from bench.cases import OURS, PYTORCH, UPSTREAM
from bench.workers import Pool, Worker


class Session(contextlib.ExitStack):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings
        self.started = time.monotonic()
        self.results = {}
        """What is saved. It holds the records themselves, so each save has all that is known by then."""
        self.records = collections.defaultdict(dict)
        self.workers = {side: self.enter_context(Worker(side, settings)) for side in (OURS, UPSTREAM, PYTORCH)}

    def say(self, text):
        print(f"[{time.monotonic() - self.started:3.0f} s] {text}", flush=True)

    def save(self):
        partial = self.settings.json.with_suffix(".partial")
        partial.write_text(json.dumps(self.results, indent=1) + "\n")
        partial.replace(self.settings.json)

    def sound(self, case):
        return "error" not in self.records[case]

    def prepare(self, cases):
        """Compiles and checks the cases. Each is checked as soon as it has compiled."""
        cases = [case for case in dict.fromkeys(cases) if not self.records[case]]
        sides = list(dict.fromkeys(case.side for case in cases))
        kernels = collections.defaultdict(list)
        for case in cases:
            kernels[case.kernel].append(case)

        def prepare_side(side):
            with Pool(side, self.settings) as pool:
                groups = {kernel: group for kernel, group in kernels.items() if group[0].side == side != PYTORCH}
                warming = {kernel: pool.submit(tasks.warm, group) for kernel, group in groups.items()}
                for case in (case for case in cases if case.side == side):
                    if case.kernel in warming:
                        self.records[case].update(warming[case.kernel].result()[case])
                    if self.sound(case):
                        self.records[case].update(self.workers[side].call(tasks.check, case))

        with ThreadPoolExecutor(len(self.workers)) as threads:
            list(threads.map(prepare_side, sides))
        self.say(f"compiled and checked {len(cases)} cases; {sum(not self.sound(case) for case in cases)} failed")
        self.save()

    def time(self, cases, rounds, milliseconds):
        """Times the sound cases in interleaved rounds, every other one backwards, so that drift reaches all alike."""
        cases = list(dict.fromkeys(cases))
        for number in range(rounds):
            for case in filter(self.sound, reversed(cases) if number % 2 else cases):
                record, reply = self.records[case], self.workers[case.side].call(tasks.measure, case, milliseconds)
                if "error" in reply:
                    record.pop("seconds", None)
                    record.update(reply)
                else:
                    record.setdefault("rounds", []).append(reply["seconds"])
                    record["seconds"] = statistics.median(record["rounds"])
            self.save()
