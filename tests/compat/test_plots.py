"""The pictures of layouts."""

import re

import pytest

import tl2triton.language as T

matplotlib = pytest.importorskip("matplotlib")


def labels(file):
    return re.findall(r">([^<>]+)</text>", file.read_text())


def test_each_element_is_labelled(tilelang, tmp_path):
    from tilelang.tools.plot_layout import plot_fragment_tv

    transposed, fragment = T.Layout((2, 3), lambda i, j: (j, i)), T.Fragment((1, 2), lambda i, j: (1 - j, 0))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        tilelang.tools.plot_layout(transposed, tmp_path, "input", formats="svg")
        tilelang.tools.plot_layout(transposed, tmp_path, "output", formats="svg", view="output")
        tilelang.tools.plot_layout(fragment.replicate(2), tmp_path, "fragment", formats="svg")
        plot_fragment_tv(fragment, tmp_path, "threads", formats="svg")
    assert labels(tmp_path / "input.svg")[-6:] == list("024135")
    assert labels(tmp_path / "output.svg")[-2:] == ["(1, 1)", "(1, 2)"]
    assert labels(tmp_path / "fragment.svg")[-4:] == ["T1/3", "L0", "T0/2", "L0"]
    assert labels(tmp_path / "threads.svg") == ["T0", "T1", "I0", "(0,0)", "(0,1)"]
    with pytest.raises(ValueError, match="formats"):
        tilelang.tools.plot_layout(transposed, tmp_path, formats="gif")
