"""Executes the code blocks of the manual.

A page's `python` blocks run as one script, but a block that starts with `# name.py` is saved as that file. In `sh`
blocks, `tl2triton` commands and examples run. A block marked `gpu` needs one; a `fragment` is only parsed.
"""

import ast
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
import torch

from tests.processes import ROOT, python

PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*) ?(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    for kind, mark, code in BLOCK.findall(page.read_text()):
        assert kind in ("python", "sh", "text", "toml", "json", "diff") and mark in ("", "gpu", "fragment"), code
        if kind == "python":
            ast.parse(textwrap.dedent(code))
        if kind == language and mark != "fragment" and (mark != "gpu" or torch.cuda.is_available()):
            yield textwrap.dedent(code)


def commands(page):
    for code in blocks(page, "sh"):
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("tl2triton "):
                yield ["-m", *shlex.split(line, comments=True)]
            elif line.startswith("python examples/"):
                yield shlex.split(line, comments=True)[1:]


@each_page
def test_the_code_runs(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = []
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / named[1]).write_text(code)
        else:
            script.append(code)
    (tmp_path / "page.py").write_text("\n".join(script))
    for command in [*commands(page), *[["page.py"]] * bool(script)]:
        done = python(*command, cwd=tmp_path)
        assert done.returncode == 0, f"{shlex.join(command)}\n{done.stderr}"


@each_page
def test_the_links_resolve(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / Path(target)).exists()] == []
