"""Evaluates tile IR directly, as the judge of the compiler. It shares no code with the passes."""

from tl2triton.reference.evaluator import evaluate
from tl2triton.reference.sanitizer import sanitize

__all__ = ["evaluate", "sanitize"]
