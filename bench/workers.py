"""Worker processes. Each holds one `tilelang`, and a fault or a hang costs only the task that caused it."""

import importlib
import multiprocessing
import os
import queue
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch

from bench.cases import OURS, UPSTREAM

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "triton.language", "triton.testing"])  # once, not in every worker
_STARTING = threading.Lock()


def _enter(side, upstream, environment):
    """Makes `import tilelang` give this side's compiler, and loads it."""
    os.environ.update(environment)
    torch.set_num_threads(1)
    if side == UPSTREAM:
        sys.path.insert(0, upstream)
    else:
        importlib.import_module("tl2triton").install()
        importlib.import_module("tl2triton.runtime.jit")
    importlib.import_module("tilelang.language")


def _usable():
    """False after a CUDA error that no later call can recover from."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _serve(pipe, log, *setting):
    with open(log, "a") as file:  # compilers are talkative
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    entered = False
    while True:
        try:
            task, args = pipe.recv()
        except EOFError:
            return
        try:
            if not entered:
                _enter(*setting)
                entered = True
            pipe.send(task(*args))
        except Exception as error:
            print(f"{task.__name__}({', '.join(map(str, args))}):\n{traceback.format_exc()}", flush=True)
            message = " ".join(f"{type(error).__name__}: {error}".split())
            pipe.send({"error": message[:400], "fatal": not _usable()})


class Worker:
    """A process that starts on its first call, and again after it is lost."""

    def __init__(self, side, settings, environment=()):
        self.setting = (settings.log, side, settings.upstream, dict(environment))
        self.timeout = settings.timeout * (1 if side == OURS else 3)
        self.process = None

    def call(self, task, *args):
        """The dict that `task(*args)` returns there, or one with an "error"."""
        if self.process is None:
            with _STARTING:
                self.pipe, far_end = _CONTEXT.Pipe()
                process = _CONTEXT.Process(target=_serve, args=(far_end, *self.setting), daemon=True)
                process.start()
                far_end.close()
            self.process = process
        try:
            self.pipe.send((task, args))
            answered = self.pipe.poll(self.timeout)
            reply = self.pipe.recv() if answered else {"error": f"no answer in {self.timeout:g} s", "fatal": True}
        except (EOFError, OSError):
            reply = {"error": "the worker process died", "fatal": True}
        if reply.get("fatal"):
            self.close()
        return reply

    def close(self):
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.join(10)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Pool:
    """Up to `settings.jobs` workers of one side."""

    def __init__(self, side, settings):
        self.workers = [Worker(side, settings) for _ in range(settings.jobs)]
        self.idle = queue.LifoQueue()
        for worker in self.workers:
            self.idle.put(worker)
        self.threads = ThreadPoolExecutor(settings.jobs)

    def submit(self, task, cases):
        """A future of {case: reply}. One worker takes all these cases, and stops at one that ends it."""
        return self.threads.submit(self._run, task, cases)

    def _run(self, task, cases):
        worker, replies, reply = self.idle.get(), {}, {}
        try:
            for case in cases:
                replies[case] = reply = reply if reply.get("fatal") else worker.call(task, case)
        finally:
            self.idle.put(worker)
        return replies

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.threads.shutdown(wait=False, cancel_futures=True)
        list(ThreadPoolExecutor(len(self.workers)).map(Worker.close, self.workers))
