"""The report on a kernel, as text and as a page."""

import os
import re
import runpy
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE
from tl2triton.explain.blocks import block_order

M = T.dynamic("M")


@tl2triton.kernel
def matmul(A: T.Tensor((M, 128), "float16"), B: T.Tensor((128, 192), "float16"), C: T.Tensor((M, 192), "float16")):
    with T.Kernel(3, T.ceildiv(M, 64)) as (bx, by):
        a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
        acc = T.alloc_fragment((64, 64), "float32")
        T.use_swizzle(2)
        T.clear(acc)
        for k in T.Pipelined(4, num_stages=3):
            T.copy(A[by * 64, k * 32], a)
            T.copy(B[k * 32, bx * 64], b)
            T.gemm(a, b, acc)
        T.copy(acc, C[by * 64, bx * 64])


class Page(HTMLParser):
    """The tags of a page, and the text under each link."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.linked, self.text, self._link = [], {}, "", None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag in ("div", "tr", "h2"):
            self._link = dict(attributes).get("data-link")

    def handle_data(self, data):
        self.text += data
        self.linked[self._link] = self.linked.get(self._link, "") + data


def test_the_text_gives_each_decision_and_its_line():
    text = tl2triton.compile(matmul.prim_func, schedule="literal").explain(target="sm_90")
    assert re.search(r"acc +one 64 x 64 tile: .+ \(test_explain.py:\d+\)", text)
    assert re.search(r"k +TMA pipeline, \d stages", text) and "row panels of 2" in text
    assert re.search(r"T.gemm\(a, b, acc\)\n.*tl.dot", text)


def test_it_describes_the_variant_last_run():
    kernel = tl2triton.compile(matmul.prim_func)
    assert "aligned calls" in kernel.explain()
    a, b, c = (torch.zeros(shape, dtype=torch.float16, device=DEVICE) for shape in ((641,), (128, 192), (5, 192)))
    kernel(a[1:].view(5, 128), b, c)
    assert "A is empty or not aligned" in kernel.explain()


def test_scratch_is_traced_to_the_line_that_causes_it():
    @tl2triton.kernel(backend="triton")
    def tickets(Bins: T.Tensor((32,), "int32")):
        with T.Kernel(1):
            counts = T.alloc_shared((4,), "int32")
            T.clear(counts)
            for i in T.Parallel(32):
                Bins[i] = T.atomic_add(counts[Bins[i]], 1, return_prev=True)

    assert re.search(r"counts +global scratch: the atomic .*\n +Bins\[i\] = T.atomic_add", tickets.explain())


def test_the_page_links_source_to_triton_and_needs_no_other_file():
    page = Page(matmul.explain(html=True, target="portable"))
    assert any(text.lstrip().startswith("T.gemm(a, b, acc)") and "tl.dot(" in text for text in page.linked.values())
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert [tag for tag, _ in page.tags].count("rect") == 3 * 20


def test_lines_are_linked_whatever_the_file_is_called(tmp_path):
    path = tmp_path / f"a:1  {'long' * 40}.py"
    path.write_text("""\
import tl2triton.language as T

@T.prim_func
def main(X: T.Tensor((4,), "float32")):
    with T.Kernel(4) as i:
        X[i] = 7
""")
    page = Page(tl2triton.compile(runpy.run_path(path)["main"]).explain(html=True))
    (linked,) = (text for link, text in page.linked.items() if link and "tl.store(" in text)
    assert linked.lstrip().startswith("X[i] = 7") and "torch" not in linked


def test_the_picture_follows_the_swizzle():
    order = block_order(matmul.program, matmul.program.kernels[0], 3, 3)
    assert order == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2), (1, 2), (0, 2)]


def test_names_strings_and_paths_do_not_become_markup(tmp_path):
    markup = "\"'><img src=x></title></script>\x1b[2J"
    path = tmp_path / '"><img src=x>.py'
    path.write_text(f"""\
import tl2triton.language as T

@T.prim_func
def main(X: T.Tensor((T.dynamic({markup.replace(" ", "/")!r}), 4), "float32")):
    with T.Kernel(X.shape[0], 4, name={markup!r}) as (i, j):
        T.use_swizzle(2)
        X[i, j] = 1  # {markup}
""")
    kernel = tl2triton.compile(runpy.run_path(path)["main"].with_attr("global_symbol", markup))
    page = Page(kernel.explain(html=True))
    assert "<img src=x></title></script>" in page.text and "img" not in [tag for tag, _ in page.tags]
    assert "\x1b" not in kernel.explain()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_accepts_the_pages_style_and_script(tmp_path):
    (tmp_path / "page.html").write_text(matmul.explain(html=True, target="portable"))
    (tmp_path / "probe.html").write_text("""<iframe src="page.html"></iframe><script>onload = () => {
        const page = frames[0].document;
        [...page.querySelectorAll(".line")].find(line => line.textContent.includes("T.gemm")).click();
        const chosen = [...page.querySelectorAll(".chosen")];
        document.body.textContent = chosen.map(line => getComputedStyle(line).cursor + ":" + line.textContent.trim());
    }</script>""")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --disable-sync --disable-quic --allow-file-access-from-files --dump-dom"
    command = ["chromium", *flags.split(), *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={tmp_path}/user"]
    dom = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True).stdout
    assert "pointer:T.gemm(a, b, acc)" in dom and "pointer:acc = tl.dot(" in dom
