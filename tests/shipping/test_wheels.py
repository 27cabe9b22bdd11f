"""Wheels, where there is nothing but NumPy."""

import base64
import csv
import hashlib
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.metadata import Metadata
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

import mlfc
from mlfc.shipping.tags import platform_tag
from tests.models import assert_same, normal, reference
from tests.stateful import CASES

USER = """
import importlib, pickle, sys
sys.path.insert(0, sys.argv[1])
results = {}
for name, frames in pickle.load(sys.stdin.buffer).items():
    package = importlib.import_module(name)
    model = package.load(threads=2)
    model.run(frames[0])
    model.reset()
    results[name] = [model.run(frame) for frame in frames]
    assert [x.name for x in model.inputs] == list(frames[0])
    try:
        model.run({})
    except package.InputError:
        continue
    sys.exit("no error")
pickle.dump(results, sys.stdout.buffer)
"""


def test_with_only_numpy_they_give_onnxruntimes_results(dense, dense_library, open_sizes, tmp_path):
    site, case = tmp_path / "site", CASES["product"]()
    libraries = {"fixed": dense_library, "open_sizes": open_sizes[1], "stateful": case.build()}
    for name, library in libraries.items():
        wheel = library.export_wheel(tmp_path / "dist", package=name)
        library.export(tmp_path / "model.tar")
        assert wheel.stat().st_size <= 1.1 * (tmp_path / "model.tar").stat().st_size
        with zipfile.ZipFile(wheel) as file:
            file.extractall(site)
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (site / folder.name).symlink_to(folder)
    rows = [{"x": normal(n, 8)} for n in (2, 7)]
    frames = {"fixed": [dense.feeds], "open_sizes": rows, "stateful": case.frames}
    command = [sys.executable, "-I", "-S", "-c", USER, site]
    results = pickle.loads(subprocess.check_output(command, input=pickle.dumps(frames)))
    expected = {
        "fixed": [reference(dense.model(), dense.feeds)],
        "open_sizes": [reference(open_sizes[0], x) for x in rows],
        "stateful": case.expected(),
    }
    for name, runs in results.items():
        for actual, wanted in zip(runs, expected[name], strict=True):
            assert_same(actual, wanted)


def test_its_name_metadata_and_record_are_what_pip_reads(open_sizes, tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    path, again = (
        open_sizes[1].export_wheel(tmp_path / x, package="My_Model", version="2.1") for x in "ab"
    )
    assert path.read_bytes() == again.read_bytes()
    name, version, _, tags = parse_wheel_filename(path.name)
    assert (name, str(version)) == ("my-model", "2.1")
    assert tags <= set(sys_tags())
    with zipfile.ZipFile(path) as wheel:
        members = {x: wheel.read(x) for x in wheel.namelist()}
    metadata = Metadata.from_email(members["my_model-2.1.dist-info/METADATA"])
    assert [x.name for x in metadata.requires_dist] == ["numpy"]
    assert "| input | `x` | float32 | `[n, 8]` |" in metadata.description
    assert open_sizes[1].module.provenance.model_sha256 in metadata.description
    assert "My_Model/py.typed" in members
    *rows, last = csv.reader(members["my_model-2.1.dist-info/RECORD"].decode().splitlines())
    assert [x[0] for x in (*rows, last)] == list(members)
    for member, digest, size in rows:
        actual = hashlib.sha256(members[member]).digest(), len(members[member])
        assert (base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "="), int(size)) == actual


def mach_o(major, minor):
    return struct.pack("<16xI12x4I", 1, 0x32, 24, 1, major << 16 | minor << 8)


@pytest.mark.parametrize(
    ("triple", "image", "tag"),
    [
        ("x86_64-unknown-linux-gnu", b"\0GLIBC_2.2.5\0GLIBC_2.34\0", "manylinux_2_34_x86_64"),
        ("aarch64-unknown-linux-gnu", b"\0GLIBC_2.2.5\0", "manylinux_2_17_aarch64"),
        ("x86_64-unknown-linux-musl", b"", "musllinux_1_2_x86_64"),
        ("aarch64-apple-darwin", mach_o(13, 0), "macosx_13_0_arm64"),
        ("aarch64-apple-darwin", mach_o(13, 3), "macosx_14_0_arm64"),
        ("x86_64-apple-darwin", mach_o(10, 15), "macosx_10_15_x86_64"),
    ],
)
def test_the_tag_follows_what_the_library_needs(triple, image, tag):
    assert platform_tag(triple, image) == tag


@pytest.mark.parametrize("package", ["my-model", "numpy", "class", "../x", "x_", None])
def test_a_name_that_cannot_be_imported_is_refused(dense_library, tmp_path, package):
    with pytest.raises(mlfc.OptionError, match="cannot name the package"):
        dense_library.export_wheel(tmp_path, package=package)
