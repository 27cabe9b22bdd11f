"""Archives round-trip, are written atomically, and are refused when they are not sound."""

import gzip
import io
import os
import random
import tarfile

import numpy as np
import pytest

from mlfc.errors import ArchiveError, OptionError
from mlfc.mlf import container, read_archive, read_summaries, write_archive
from tests.mlf.modules import module
from tests.sampling import seeds

CONSTANTS = "codegen/host/lib/default_lib1.o"


@pytest.fixture
def path(tmp_path):
    write_archive([module()], tmp_path / "model.tar")
    return tmp_path / "model.tar"


def unpack(path):
    folder = path.with_name("unpacked")
    with tarfile.open(path) as tar:
        for info in filter(tarfile.TarInfo.isfile, tar):
            (folder / info.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / info.name).write_bytes(tar.extractfile(info).read())
    return folder


def append(path, name, **fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    with tarfile.open(path, "a") as tar:
        tar.addfile(info)


@pytest.mark.parametrize("form", ["model.tar", "model.tar.gz", "folder"])
def test_modules_round_trip_with_aligned_files(tmp_path, form):
    written = [module("first"), module("second", linkage=None, faults={})]
    write_archive(written, tmp_path / form)
    read = read_archive(unpack(tmp_path / form) if form == "folder" else tmp_path / form)
    assert read == written
    assert [m.files for m in read] == [m.files for m in written]
    constants = read[0].files[read[0].linkage.constants_member]
    assert isinstance(constants, memoryview) and constants.readonly
    assert np.frombuffer(constants, np.uint8).ctypes.data % 512 == 0


def test_layout_is_tvms(tmp_path):
    write_archive([module("a"), module("b")], tmp_path / "two.tar")
    with tarfile.open(tmp_path / "two.tar", "r:") as tar:
        names = tar.getnames()
        assert tar.getmember("./metadata.json").isfile()
        assert tar.getmember("./codegen/host").isdir()
        assert {(m.uid, m.gid, m.uname, m.gname) for m in tar} == {(0, 0, "root", "root")}
    assert names[0] == "." and all(name.startswith("./") for name in names[1:])
    assert names.count("./runtime/pool.o") == 1


@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
def test_bytes_repeat_with_source_date_epoch(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    one, two = tmp_path / f"one{suffix}", tmp_path / f"two{suffix}"
    write_archive([module("a"), module("b")], one)
    backwards = dict(reversed(module("a").files.items()))
    write_archive([module("b"), module("a", files=backwards)], two)
    assert one.read_bytes() == two.read_bytes()
    assert read_summaries(one)[0].export_datetime == "1970-01-02 00:00:00Z"


def test_a_malformed_epoch_is_refused(path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "yesterday")
    with pytest.raises(OptionError, match="SOURCE_DATE_EPOCH"):
        write_archive([module()], path)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([], "no module"),
        ([module("a"), module("a")], "two modules are named 'a'"),
        ([module("a-b"), module("A_b")], "two modules are named 'a_b'"),
        ([module("a"), module("b", files={"runtime/pool.o": b"other"})], "differ in runtime/pool"),
        ([module(files={"../up": b""})], "outside"),
    ],
)
def test_modules_that_cannot_share_an_archive(tmp_path, modules, message):
    with pytest.raises(ArchiveError, match=message):
        write_archive(modules, tmp_path / "model.tar")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_archive(path, monkeypatch):
    def fill_the_disk(*_):
        yield b"half"
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(container, "_tar_pieces", fill_the_disk)
    with pytest.raises(ArchiveError, match="No space"):
        write_archive([module("other")], path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_overwriting_does_not_disturb_a_reader(path):
    (loaded,) = read_archive(path)
    write_archive([module("other", files={}, linkage=None)], path)
    assert loaded.files == module().files


def test_bad_destinations(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for destination in (tmp_path, tmp_path / "pipe", tmp_path / "absent/model.tar", "", None):
        with pytest.raises(ArchiveError, match="cannot write"):
            write_archive([module()], destination)
    for source in (tmp_path, tmp_path / "pipe", tmp_path / "absent", "", None):
        with pytest.raises(ArchiveError, match="cannot read"):
            read_archive(source)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_truncation_is_refused(path, pack):
    whole = pack(path.read_bytes())
    end = len(whole) - (512 if pack is bytes else 0)
    for size in range(0, end, 128):
        path.write_bytes(whole[:size])
        with pytest.raises(ArchiveError, match=r"model\.tar"):
            read_archive(path)


@pytest.mark.parametrize("seed", seeds(3, 50))
def test_damage_never_escapes_as_another_error(path, seed):
    rng, whole = random.Random(seed), path.read_bytes()
    start = whole.index(b'{\n  "modules"')
    refused = 0
    for _ in range(100):
        damaged = bytearray(whole)
        low, high = rng.choice([(0, len(whole)), (start, start + 2500)])
        damaged[rng.randrange(low, high)] = rng.choice(b'\0\xff-09"[{ax')
        path.write_bytes(damaged)
        try:
            read_archive(path), read_summaries(path)
        except ArchiveError:
            refused += 1
    assert refused > 20


def test_foreign_files(path):
    path.write_bytes(b"\x08\x07ONNX" * 500)
    with pytest.raises(ArchiveError, match="not a tar file"):
        read_archive(path)
    with tarfile.open(path, "w") as tar:
        tar.addfile(tarfile.TarInfo("notes.txt"), io.BytesIO())
    with pytest.raises(ArchiveError, match=r"no metadata\.json"):
        read_archive(path)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("../escape", {}, "outside"),
        ("./src/../../escape", {}, "outside"),
        ("/escape", {}, "outside"),
        ("..\\escape", {}, "outside"),
        ("./link", {"type": tarfile.SYMTYPE, "linkname": "metadata.json"}, "link"),
        ("./link", {"type": tarfile.LNKTYPE, "linkname": "metadata.json"}, "link"),
        ("./pipe", {"type": tarfile.FIFOTYPE}, "special file"),
        ("metadata.json", {}, "twice"),
    ],
)
def test_unsafe_members(path, name, fields, message):
    append(path, name, **fields)
    with pytest.raises(ArchiveError, match=message):
        read_archive(path)


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_SPARSE])
@pytest.mark.parametrize("size", [1 << 50, 1 << 70, -512])
def test_a_header_that_lies_about_its_size(path, kind, size):
    info = tarfile.TarInfo("./huge")
    info.type, info.size = kind, size
    whole = path.read_bytes()
    path.write_bytes(whole[:-1024] + info.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    with pytest.raises(ArchiveError):
        read_archive(path)


def test_bombs(path, monkeypatch):
    monkeypatch.setattr(container, "MAX_MEMBERS", 5)
    with pytest.raises(ArchiveError, match="more than 5 members"):
        read_archive(path)
    path.write_bytes(gzip.compress(bytes(1 << 20)) * 200)
    with pytest.raises(ArchiveError, match="expands"):
        read_archive(path)


def test_an_unpacked_folder_may_be_edited_but_not_broken(path):
    folder = unpack(path)
    (folder / "runtime/include/empty.h").write_text("/* edited */")
    (folder / "build").symlink_to(path.parent)
    assert read_archive(folder) == [module()]
    (folder / CONSTANTS).write_bytes(b"short")
    with pytest.raises(ArchiveError, match="wrong size"):
        read_archive(folder)
    (folder / CONSTANTS).unlink()
    with pytest.raises(ArchiveError, match="is missing"):
        read_archive(folder)
    (folder / CONSTANTS).symlink_to(path)
    with pytest.raises(ArchiveError, match="is a link"):
        read_archive(folder)
