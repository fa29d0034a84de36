"""The examples still compile to the code in this folder."""

import pytest

from bench.digest import TARGETS, first_differences
from tests.golden import FOLDER, IN_GLUON, NAMES, modules


@pytest.mark.usefixtures("example")
@pytest.mark.parametrize("name", NAMES)
def test_the_generated_code_is_unchanged(name):
    for path, text in modules(name).items():
        changes = first_differences(path.read_text(), text)
        assert not changes, f"{path.name} differs. If that is meant, run `python -m tests.golden`.\n{changes}"


def test_every_file_belongs_to_an_example():
    expected = {f"{name}.{target}.txt" for name in NAMES for target in TARGETS} | {
        f"{name}.gluon.txt" for name in IN_GLUON
    }
    assert {path.name for path in FOLDER.glob("*.txt")} == expected
