"""The cache's folder keeps to its limits, and to its own files."""

import os

import pytest

from mlfc.cli import main
from mlfc.support import cache as module
from mlfc.support.cache import Cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFC_CACHE", str(tmp_path / "cache"))
    return module.open_cache()


def test_a_value_comes_back_and_only_its_owner_may_read_it(cache, monkeypatch):
    cache.put("key", {"view": memoryview(b"abc"), "empty": memoryview(b""), "plain": b"d"})
    assert cache.get("key") == {"view": b"abc", "empty": b"", "plain": b"d"}
    assert cache.get("other") is None
    assert {x.stat().st_mode & 0o077 for x in (cache.folder, *cache.folder.iterdir())} == {0}
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert cache.get("key") is None


def test_an_entry_serves_only_its_own_key_and_compiler(cache, monkeypatch):
    cache.put("key", 1)
    cache._path("key").rename(cache._path("other"))
    cache.put("key", 2)
    assert (cache.get("other"), cache.get("key")) == (None, 2)
    monkeypatch.setattr(module, "_compiler", lambda: "another release")
    assert cache.get("key") is None


@pytest.mark.parametrize("limit", [("MAX_BYTES", 4500), ("MAX_ENTRIES", 4)])
def test_what_was_used_longest_ago_goes_first(cache, monkeypatch, limit):
    monkeypatch.setattr(module, *limit)
    for age, key in enumerate("abcdef"):
        cache.put(key, bytes(1000))
        os.utime(cache._path(key), (age, age))
    cache.get("a")
    cache.trim()
    assert [key for key in "abcdef" if cache.get(key)] == list("adef")


def test_the_draft_of_a_killed_writer_goes_in_time(cache):
    cache.put("key", 1)
    old, new = (cache.folder / f"{x}{module._DRAFT}" for x in ("old", "new"))
    old.touch(), new.touch(), os.utime(old, (0, 0))
    cache.trim()
    assert (old.exists(), new.exists(), cache.get("key")) == (False, True, 1)


def test_the_command_clears_entries_and_nothing_else(cache, capsys):
    cache.put("key", 1)
    (cache.folder / "notes.txt").write_text("mine")
    for arguments, entries in ((["cache"], 1), (["cache", "--clear"], 0)):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        assert capsys.readouterr().out.startswith(f"{cache.folder}: {entries} entries")
    assert [x.name for x in cache.folder.iterdir()] == ["notes.txt"]


def test_there_is_none_once_mlfc_has_changed_under_the_process(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFC_CACHE", str(tmp_path))
    monkeypatch.setattr("mlfc.support.cache.IMPORTED_AT", 0)
    assert module.open_cache() is None


def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("MLFC_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert module.open_cache() == Cache(tmp_path / "mlfc")
