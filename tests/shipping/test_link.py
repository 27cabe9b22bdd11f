"""The link step, and the choice of its compiler."""

import ctypes
import importlib.util

import pytest

import mlfc
from mlfc.shipping.link import compiler_for, link_library
from mlfc.target.host import host_triple


def test_only_the_listed_symbols_are_exported(tmp_path):
    source = b"int hidden(void) { return 6; } int shown(void) { return hidden() + 1; }"
    (tmp_path / "a.so").write_bytes(link_library(host_triple(), {"a.c": source}, ["shown"]))
    library = ctypes.CDLL(str(tmp_path / "a.so"))
    assert library.shown() == 7
    assert not hasattr(library, "hidden")


def test_with_no_compiler_the_extra_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(mlfc.ArchiveError, match=r"mlfc\[zig\]"):
        compiler_for(host_triple())
