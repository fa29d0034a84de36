"""Executes the code blocks of the manual, and checks its links, paths and names.

A page's `python` blocks run as one script, but a block that starts with `# name.py` is saved as that file. In `sh`
blocks, `tl2triton` commands and examples run. A block marked `gpu` needs one; a `fragment` is only parsed.
"""

import ast
import re
import shlex
import shutil
import textwrap

import pytest
import torch

import tl2triton
from tests.processes import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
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
    together = [command[2:] for command in commands(page) if command[:2] == ["-m", "tl2triton"] and command[2] != "run"]
    apart = [command for command in commands(page) if command[2:] not in together]
    in_one_process = f"from tl2triton.cli import main\nfor line in {together}:\n    assert main(line) == 0, line"
    for command in [*[["-c", in_one_process]] * bool(together), *apart, *[["page.py"]] * bool(script)]:
        done = python(*command, cwd=tmp_path)
        assert done.returncode == 0, f"{shlex.join(command)}\n{done.stderr}"


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    return [
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("(?m)^#+ (.*)", prose(page))
    ]


@each_page
def test_the_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page)):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_paths_exist(name):
    """A path may start at any folder of the package."""
    folders = [ROOT, *(path.parent for path in ROOT.glob("tl2triton/**/__init__.py"))]
    paths = re.findall(r"`([a-z_.][a-z_/]*(?:/|\.py|\.sh))`", prose(ROOT / name))
    assert paths and [path for path in paths if not any((folder / path).exists() for folder in folders)] == []


def test_each_public_name_and_each_variable_is_described():
    assert [name for name in tl2triton.__all__ if f"`{name}" not in prose(ROOT / "docs/api.md")] == []
    source = "".join(path.read_text() for path in ROOT.glob("tl2triton/**/*.py"))
    read, described = (set(re.findall(r"TL2TRITON_\w+", text)) for text in (source, prose(ROOT / "docs/debugging.md")))
    assert read - {"TL2TRITON_RUN"} == described  # That one only carries the options of `run` to child processes.


@pytest.mark.parametrize("name", ["README.md", "docs/performance.md"])
def test_the_headline_figures_are_the_recorded_ones(name):
    def figures(page):
        return re.findall(r"\| (\d+) \| \**([\d.]+)×\** \|(?: \d+ \|)* ([\d.]+)×", page.read_text())[:3]

    recorded = figures(ROOT / "docs/open-suites.md")
    assert len(recorded) == 3 and figures(ROOT / name) == recorded
