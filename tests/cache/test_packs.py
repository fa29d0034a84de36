"""`tl2triton cache`: what it shows, removes, exports and imports."""

import errno
import hashlib
import os
import stat
import time
import zipfile
from pathlib import Path

import pytest

from tl2triton.cache import compiles, pack, store
from tl2triton.cli import main

pytestmark = pytest.mark.usefixtures("own_cache")
PLAN, TUNED = store.lasting_key("plan"), store.lasting_key("tuned")


def compiled(name, size=1):
    job = compiles.Job("binaries", name, {}, dict)
    return compiles.recalled(job, lambda: compiles.Result("x" * size)).value


def fill():
    compiled("kernel")
    store.save("plans", PLAN, {"num_warps": 2})
    store.save("autotune", TUNED, {"best": 1})
    store.source_file("x = 1\n")


def contents(folder="."):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def exported(monkeypatch):
    """A pack of a full cache. The cache is then another folder, which does not exist."""
    fill()
    assert main(["cache", "export", "pack"]) == 0
    monkeypatch.setenv("TL2TRITON_CACHE_DIR", "other")
    return Path("pack").read_bytes()


def sealed(members, version=1, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("pack", "w", method) as archive:
        archive.comment = f"tl2triton pack {version} sha256 {'0' * 64}".encode()
        for name, data in members:
            archive.writestr(name, data)
    head = Path("pack").read_bytes()[:-64]
    Path("pack").write_bytes(head + hashlib.sha256(head).hexdigest().encode())


def module(data):
    return f"v1/modules/{hashlib.sha256(data).hexdigest()[:32]}.py", data


def test_info_counts_each_kind_and_makes_nothing(capsys, own_cache):
    assert main(["cache", "info"]) == 0 and not own_cache.exists()
    fill()
    capsys.readouterr()
    assert main(["cache", "info"]) == 0
    first, *rows = capsys.readouterr().out.splitlines()
    counts = {row.split()[0]: int(row.split()[1]) for row in rows}
    assert str(own_cache) in first and (counts["autotune"], counts["proofs"], counts["total"]) == (1, 0, 5)


def test_a_pack_carries_every_entry_and_is_the_same_each_time(monkeypatch):
    data, before = exported(monkeypatch), os.umask(0)
    try:
        assert main(["cache", "import", "pack"]) == main(["cache", "export", "again"]) == 0
    finally:
        os.umask(before)
    assert contents("other") == contents("cache") and Path("again").read_bytes() == data
    made = (Path("again"), Path("other"), *Path("other").rglob("*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o755, 0o644}
    assert (store.load("plans", PLAN), store.load("autotune", TUNED)) == ({"num_warps": 2}, {"best": 1})


def test_an_import_keeps_what_is_there_and_replaces_a_link(monkeypatch):
    exported(monkeypatch)
    store.save("plans", store.key("own"), 1)
    Path("outside").write_text("mine")
    Path(f"other/v1/plans/{PLAN}.json").symlink_to(Path("outside").resolve())
    assert main(["cache", "import", "pack"]) == 0
    assert (store.load("plans", store.key("own")), store.load("plans", PLAN)) == (1, {"num_warps": 2})
    assert Path("outside").read_text() == "mine"


def test_an_import_follows_no_link_out_of_the_cache(monkeypatch, capsys):
    exported(monkeypatch)
    Path("outside").mkdir()
    Path("other/v1").mkdir(0o755, parents=True)
    Path("other/v1/plans").symlink_to(Path("outside").resolve())
    assert main(["cache", "import", "pack"]) == 1
    assert "is a link" in capsys.readouterr().err and not contents("outside")


def test_a_damaged_pack_changes_nothing(monkeypatch, capsys):
    data = exported(monkeypatch)
    flipped = (data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in range(0, len(data), 41))
    for damaged in (b"", data[:-1], data[: len(data) // 2], data + b"\n", *flipped):
        Path("pack").write_bytes(damaged)
        assert main(["cache", "import", "pack"]) == 1
        assert "nothing was changed" in capsys.readouterr().err and not Path("other").exists()


def test_an_import_that_fills_the_disk_adds_no_entry(monkeypatch, capsys):
    exported(monkeypatch)
    fdopen, opened = os.fdopen, []

    def until_full(descriptor, mode):
        opened.append(descriptor)
        if len(opened) > 2:
            os.close(descriptor)
            raise OSError(errno.ENOSPC, "No space left on device")
        return fdopen(descriptor, mode)

    monkeypatch.setattr(os, "fdopen", until_full)
    assert main(["cache", "import", "pack"]) == 1
    assert "No space left" in capsys.readouterr().err and not any(contents("other").values())


def special(mode):
    name, data = module(b"/etc")
    member = zipfile.ZipInfo(name)
    member.external_attr = mode << 16
    return member, data


@pytest.mark.parametrize(
    ("member", "told"),
    [
        *(((name, b""), "no entry") for name in ("../out.py", "/out.py", "v1/modules/../../../out.py", "v1/x/y.json")),
        ((module(b"")[0].replace("v1", ".."), b""), "no entry"),
        *((special(mode), "no entry") for mode in (stat.S_IFLNK, stat.S_IFCHR, stat.S_IFIFO)),
        ((module(b"1")[0], b"2"), "is damaged"),
        (module(bytes(2001)), "the limit is 2000"),
    ],
)
def test_a_pack_that_holds_anything_else_is_refused_whole(member, told, capsys, monkeypatch):
    monkeypatch.setattr(pack, "MAX_ENTRY_BYTES", 2000)
    sealed([module(b"x = 1"), member])
    assert main(["cache", "import", "pack"]) == 1
    assert told in capsys.readouterr().err and list(contents()) == [Path("pack")]


def test_other_formats_and_packs_that_grow_too_much_are_refused(capsys, monkeypatch):
    monkeypatch.setattr(pack, "_ALWAYS_ALLOWED", 0)
    for arguments, told in [
        (([], 2), "format 2"),
        (([module(b"1")], 1, zipfile.ZIP_BZIP2), "unknown method"),
        (([module(bytes(1 << 20))],), "100 times"),
    ]:
        sealed(*arguments)
        assert main(["cache", "import", "pack"]) == 1 and told in capsys.readouterr().err
    assert main(["cache", "import", "absent"]) == 2


def test_damaged_entries_are_not_exported_and_nor_is_an_open_cache(own_cache, capsys):
    fill()
    (own_cache / f"v1/plans/{PLAN}.json").write_text("damaged")
    assert main(["cache", "export", "pack"]) == 0
    assert [name for name in zipfile.ZipFile("pack").namelist() if "plans" in name] == []
    before = Path("pack").read_bytes()
    (own_cache / "v1/binaries").chmod(0o775)
    assert main(["cache", "export", "pack"]) == 1
    assert "can write" in capsys.readouterr().err and Path("pack").read_bytes() == before


@pytest.mark.parametrize("command", [["clear"], ["prune", "--max-size", "0"]])
def test_only_our_files_are_removed(own_cache, command):
    fill()
    theirs = [own_cache / name for name in ("notes.txt", "v1/notes.txt", "v1/binaries/notes.json", "v2/plans/a.json")]
    theirs += [own_cache / f"v1/data/{PLAN}.json", Path(f"outside/{PLAN}.json")]
    for path in theirs:
        path.parent.mkdir(0o755, parents=True, exist_ok=True)
        path.write_text("mine")
    (own_cache / "v1/proofs").symlink_to(Path("outside").resolve())
    assert main(["cache", *command]) == 0
    assert [path.read_text() for path in theirs] == ["mine"] * len(theirs)
    assert {path.parent.name for path in store.files()} == (set() if command == ["clear"] else {"plans", "autotune"})


def test_prune_removes_what_cannot_be_used_and_keeps_tuning_results(own_cache, monkeypatch):
    fill()
    useful = store.files()
    with monkeypatch.context() as earlier:
        earlier.setattr(compiles, "__version__", "0.0.1")
        compiled("kernel")
    store.save("binaries", store.key("released"), {"asm": {}, "metadata": {}})
    (own_cache / f"v1/plans/{store.key('damaged')}.json").write_text("damaged")
    young, old = (own_cache / f"v1/plans/{digit * 32}.partial" for digit in "01")
    young.touch()
    old.touch()
    os.utime(old, (0, 0))
    assert main(["cache", "prune"]) == 0
    assert store.files() == sorted([*useful, young])


@pytest.mark.parametrize("limit", [["--days", "5"], ["--max-size", "15K"]])
def test_prune_removes_the_code_that_was_used_least_recently(limit, monkeypatch):
    store.save("plans", PLAN, 1)
    compiled("stale", 10_000)
    for path in store.files():
        os.utime(path, (time.time() - 6 * 86400,) * 2)
    compiled("fresh", 10_000)
    assert main(["cache", "prune"]) == main(["cache", "export", "pack"]) == 0  # Neither counts as a use.
    assert main(["cache", "prune", *limit]) == 0
    assert [path.parent.name for path in store.files()] == ["binaries", "origins", "plans"]
    assert (len(compiled("fresh")), len(compiled("stale"))) == (10_000, 1)
