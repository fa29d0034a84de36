"""Choosing the fastest of several configurations of a TileLang program."""

from tl2triton.autotuner.decorator import autotune, jit
from tl2triton.autotuner.inputs import get_autotune_inputs, set_autotune_inputs
from tl2triton.autotuner.result import AutotuneResult
from tl2triton.autotuner.tuner import AutoTuner

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "get_autotune_inputs", "jit", "set_autotune_inputs"]
