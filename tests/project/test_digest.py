"""The digest of generated code."""

import pickle
import shutil

import pytest

from bench import digest


@pytest.fixture
def written(tmp_path, example):
    """A digest of one program of each kind, and of one that fails."""
    fuzzed, recorded, out = tmp_path / "fuzzed", tmp_path / "recorded" / "a-test", tmp_path / "before"
    assert digest.main(["fuzz", "1", str(fuzzed)]) == 0
    (fuzzed / "seed_broken.py").write_text("raise KeyError('lost')")
    kernel = example("softmax").softmax(4, 64)
    recorded.mkdir(parents=True)
    (recorded / "0.pickle").write_bytes(pickle.dumps({"program": kernel.program, "out_idx": [1], "pass_configs": {}}))
    sources = ["--fuzzed", str(fuzzed), "--recorded", str(recorded.parent)]
    assert digest.main(["write", str(out), *sources, "-k", "softmax-0|seed|a-test"]) == 0
    return out


def test_a_digest_holds_each_module_or_its_error(written):
    modules = {str(path.relative_to(written)): path.read_text() for path in written.glob("*/*")}
    names = ["benchmark/softmax-0", "fuzzed/seed_0", "fuzzed/seed_broken", "recorded/a-test-0"]
    assert sorted(modules) == [f"{name}.{target}.py" for name in names for target in digest.TARGETS]
    for name, text in modules.items():
        assert text == "# KeyError: 'lost'\n" if "broken" in name else "@triton.jit" in text


def test_a_comparison_shows_what_changed_and_what_is_missing(written, tmp_path, capsys):
    after = shutil.copytree(written, tmp_path / "after")
    assert digest.main(["compare", str(written), str(after)]) == 0
    changed = after / "benchmark" / "softmax-0.sm_90.py"
    changed.write_text(changed.read_text().replace("import torch", "import other"))
    (after / "fuzzed" / "seed_0.portable.py").unlink()
    capsys.readouterr()
    assert digest.main(["compare", str(written), str(after)]) == 1
    printed = capsys.readouterr().out
    assert "-import torch\n+import other" in printed and f"seed_0.portable.py: only in {written}" in printed
    assert "benchmark: 1 of 2 modules differ" in printed and "recorded: 0 of 2 modules differ" in printed


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["write", "."], "exists"),
        (["write", "new", "--recorded", "."], "holds no"),
        (["compare", ".", "."], "holds no"),
    ],
)
def test_a_wrong_folder_is_named(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        digest.main(args)
    assert message in capsys.readouterr().err
