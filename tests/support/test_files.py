"""A file that is replaced keeps its access, and is on the disk before it takes the name."""

import os
import stat
import struct

import pytest

from mlfc.errors import OptionError
from mlfc.support.files import replacing, writing

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def old(tmp_path):
    mask, path = os.umask(0o022), tmp_path / "file"
    path.write_bytes(b"old")
    yield path
    os.umask(mask)


def mode(file):
    return stat.S_IMODE(os.stat(file).st_mode)


def replace(path):
    with writing(path), replacing(path) as file:
        file.write(b"new")


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o666, 0o700], ids=oct)
@pytest.mark.parametrize("name", ["file", "link"])
def test_the_mode_stays_and_the_draft_never_has_more(old, monkeypatch, name, wanted):
    def spy(*arguments, real=os.open, **options):
        descriptor = real(*arguments, **options)
        born.append(mode(descriptor))
        return descriptor

    born = []
    old.chmod(wanted)
    old.with_name("link").symlink_to(old)
    monkeypatch.setattr(os, "open", spy)
    replace(old.with_name(name))
    assert (old.read_bytes(), mode(old), born[0] & ~wanted) == (b"new", wanted, 0)


def test_a_new_file_follows_the_umask(old):
    os.umask(0o027)
    replace(new := old.with_name("new"))
    assert mode(new) == 0o640


def test_the_data_is_synced_before_the_rename_and_the_folder_after(old, monkeypatch):
    def spy(descriptor):
        status = os.fstat(descriptor)
        syncs.append((stat.S_ISDIR(status.st_mode) or status.st_size, old.read_bytes()))

    syncs = []
    monkeypatch.setattr(os, "fsync", spy)
    replace(old)
    assert syncs == [(3, b"old"), (True, b"new")]


def test_a_read_only_file_is_refused(old, monkeypatch):
    old.chmod(0o444)
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "access", lambda path, _: mode(path) & stat.S_IWUSR)
    with pytest.raises(OptionError, match="it is read-only"):
        replace(old)
    assert old.read_bytes() == b"old"


@as_root
def test_the_owner_and_the_group_stay(old):
    os.chown(old, NOBODY, NOBODY)
    old.chmod(0o640)
    replace(old)
    assert (old.stat().st_uid, old.stat().st_gid, mode(old)) == (NOBODY, NOBODY, 0o640)


@as_root
@pytest.mark.parametrize(("before", "after"), [(0o660, 0o600), (0o664, 0o644), (0o604, 0o600)])
def test_another_group_gains_nothing(old, monkeypatch, before, after):
    def refuse(*arguments):
        raise PermissionError

    os.chown(old, -1, NOBODY)
    old.chmod(before)
    monkeypatch.setattr(os, "fchown", refuse)
    replace(old)
    assert mode(old) == after


@pytest.mark.parametrize("own", [True, False])
def test_the_acl_is_the_old_files_and_not_the_folders(old, own):
    # The owner, one more reader, the group, the mask and the others.
    entries = (1, 6, -1), (2, 4, NOBODY), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *x) for x in entries)
    old.chmod(0o640)
    try:
        os.setxattr(*((old, ACCESS) if own else (old.parent, DEFAULT)), acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    replace(old)
    assert [os.getxattr(old, x) for x in os.listxattr(old) if x == ACCESS] == [acl] * own
    assert mode(old) == 0o640
