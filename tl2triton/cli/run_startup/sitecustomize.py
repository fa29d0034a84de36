"""Found through PYTHONPATH by the child processes of `tl2triton run`, which it sets up like their parent."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_shadowed() -> None:
    """Runs the `sitecustomize` that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    path = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _run_shadowed()
    if importlib.util.find_spec("triton"):
        if not importlib.util.find_spec("tl2triton"):  # The parent ran from a checkout that is not installed.
            sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
        from tl2triton.cli.run import Session

        Session.resume()
