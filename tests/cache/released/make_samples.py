"""Writes `samples/` with release 0.1.0 (commit f1b56a7), on Triton 3.6.0, with no GPU. From the repository's root:

    git worktree add ../release f1b56a7
    PYTHONPATH=../release python tests/cache/released/make_samples.py

Files are named by relative paths, so that the samples hold no path of the machine that made them.
"""

import json
import os
import pickle
import pkgutil
import re
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from types import ModuleType

import tl2triton
import tl2triton.language as T
from tl2triton import limits
from tl2triton.compat import tree
from tl2triton.hardware.target import TARGETS
from tl2triton.runtime import tuning
from tl2triton.runtime.autotuner import AutoTuner
from tl2triton.runtime.profiler import TensorSupplyType, do_bench, torch_assert_close
from tl2triton.runtime.torch_ops import operator_of
from tl2triton.runtime.translate import translate

HERE = Path("tests/cache/released")
SAMPLES = HERE / "samples"


def load_programs():
    module = sys.modules["tests.cache.released.programs"] = ModuleType("tests.cache.released.programs")
    module.__file__ = str(HERE / "programs.py")
    exec(compile(Path(module.__file__).read_text(), module.__file__, "exec"), vars(module))
    return module


def host_objects(programs):
    kernel = programs.kernels()["plain"]
    tuner = AutoTuner(programs.scale, [{"block": 32}]).set_compile_args(out_idx=[1])
    tuner.set_profile_args(supply_type=TensorSupplyType.One, warmup=1, rep=1)
    inputs = [programs.torch.ones(64)]
    with tl2triton.runtime.autotuner.set_autotune_inputs(inputs):
        result = tuner.run()
    try:
        tl2triton.compile(T.prim_func(programs.doubled))
    except tl2triton.CompileError as error:
        refusal = error
    return {
        "supply_type": TensorSupplyType.Normal,
        "params": programs.matmul(128).params,
        "dynamic_params": kernel.params,
        "tuner": tuner,
        "result": result,
        "plan": tl2triton.plan_gemm(512, 512, 512, arch="sm_90"),
        "target": TARGETS["gfx942"],
        "options": kernel.options,
        "machine_code": kernel.build()[0].code,
        "prim_func": programs.with_layouts,
        "factory": programs.matmul,
        "error": refusal,
        "functions": [
            do_bench,
            torch_assert_close,
            *(getattr(tl2triton, name) for name in ("autotune", "export_macro", "plan_gemm", "register_op", "jit")),
        ],
    }


def public_names():
    """The names that the manual and the examples mention, and those that the packages export."""
    root = Path(tl2triton.__file__).parents[1]
    files = [root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/**/*.py")]
    mentioned = re.findall(r"\b(?:tl2triton|tilelang)(?:\.\w+)+", "\n".join(file.read_text() for file in files))
    names = {*mentioned, *tree.PACKAGES, *(f"tl2triton.{name}" for name in tl2triton.__all__)}
    names |= {f"tl2triton.limits.{name}" for name in vars(limits) if name.isupper()}
    tl2triton.install()
    return sorted(name for name in names if resolves(name))


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def main():
    shutil.rmtree(SAMPLES, ignore_errors=True)
    SAMPLES.mkdir()
    os.environ.update(TL2TRITON_CACHE_DIR=str(SAMPLES / "cache"), TL2TRITON_DISABLE_CACHE="1")
    programs = load_programs()
    for name, value in {**programs.kernels(), "host_objects": host_objects(programs)}.items():
        (SAMPLES / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))
    (SAMPLES / "translated.py").write_text(translate([programs.matmul(128)], "portable"))
    traced = programs.traced_kernels()
    facts = {
        "python": sys.version_info[:2],
        "fingerprints": {name: kernel.fingerprint for name, kernel in traced.items()},
        "operators": {name: operator_of(kernel)._qualname for name, kernel in traced.items()},
        "corrected": operator_of(tl2triton.compile(programs.corrected))._name,
        "exported": programs.exported_operators(),
        "names": public_names(),
    }

    # A stand-in for the clock makes each plan faster than the one before, so the planner's own never wins.
    clock = iter(range(1000, 0, -50))
    tuning.can_measure, tuning.milliseconds = (lambda device: True), (lambda function, device: next(clock))
    os.environ["TL2TRITON_DISABLE_CACHE"] = "0"
    facts["plans"] = {target: asdict(programs.tuned_plan(target)) for target in ("sm_90", "gfx942")}
    facts["autotuned"] = programs.autotuned().get_tuner_result()
    facts["autotuned_with_reference"] = programs.autotuned(ref_prog=programs.doubled).get_tuner_result()
    (SAMPLES / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")

    # One module and one binary stand for their kinds.
    for kind in ("modules", "binaries"):
        shutil.rmtree(SAMPLES / "cache" / "v1" / kind)
    programs.kernels()["plain"].build()


if __name__ == "__main__":
    main()
