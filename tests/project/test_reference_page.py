"""The API reference agrees with the docstrings."""

from tests.reference_page import PAGE, renewed


def test_the_page_is_not_stale():
    assert PAGE.read_text(encoding="utf-8") == renewed(), "run `python -m tests.reference_page`"
