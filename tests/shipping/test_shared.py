"""Shared libraries, from Python and from C."""

import ctypes
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from onnx import helper

import mlfc
from tests.backends import STRICT_C
from tests.external import tool
from tests.models import Net, assert_same, normal, reference
from tests.stateful import CASES


def exported(library, path):
    library.export(path)
    return path


def scaling(factor, **options):
    net = Net()
    net.Mul(net.input(normal(4), "x"), np.full(4, factor, np.float32))
    return mlfc.build(net.model(), threads=1, **options)


def scaled(model):
    return model.run({"x": np.ones(4, np.float32)})["t0"][0]


def test_it_exports_what_its_header_declares_and_needs_only_the_c_library(dense_library, tmp_path):
    path = exported(dense_library, tmp_path / "model.so")
    listing = subprocess.check_output([tool("nm"), "-D", "--defined-only", path], text=True)
    names = "describe", "error", "invoke", "run", "set_threads"
    assert sorted(listing.split()[2::3]) == [f"tvmgen_default_{x}" for x in names]
    assert all(f"tvmgen_default_{x}(" in (tmp_path / "model.h").read_text() for x in names)
    dynamic = subprocess.check_output([tool("readelf"), "-d", path], text=True)
    needed = set(re.findall(r"NEEDED.*\[(\w+)", dynamic))
    assert needed <= {"libc", "libm", "libpthread", "ld"}
    assert os.fsencode(tmp_path) not in path.read_bytes()
    assert path.read_bytes() == exported(dense_library, tmp_path / "again.so").read_bytes()


def test_any_language_can_call_it_from_its_description(dense, dense_library, tmp_path):
    library = ctypes.CDLL(exported(dense_library, tmp_path / "model.so"))
    library.tvmgen_default_describe.restype = ctypes.c_char_p
    description = json.loads(library.tvmgen_default_describe())
    (output,) = description["outputs"]
    result = np.empty(output["shape"], output["dtype"])
    memory = np.empty(description["workspace_bytes"] + 64, np.uint8)
    arrays = dense.feeds["x"], result, memory[-memory.ctypes.data % 64 :]
    assert (
        library.tvmgen_default_invoke((ctypes.c_void_p * 3)(*(x.ctypes.data for x in arrays))) == 0
    )
    assert_same({output["name"]: result}, reference(dense.model(), dense.feeds))


def test_open_sizes(open_sizes, tmp_path):
    model, library = open_sizes
    loaded = mlfc.load(exported(library, tmp_path / "model.so"))
    for feeds in ({"x": normal(n, 8)} for n in (1, 9, 4)):
        assert_same(loaded.run(feeds), reference(model, feeds))
    with pytest.raises(mlfc.InputError, match="1 to 9"):
        loaded.run({"x": normal(10, 8)})


def test_each_model_of_one_file_has_a_state_of_its_own(tmp_path):
    case = CASES["checked"]()
    path = exported(case.build(), tmp_path / "model.so")
    first, second = mlfc.load(path), mlfc.load(path)
    case.check(first)
    case.check(second)
    first.reset()
    case.check(first)


def test_labels(tmp_path):
    net = Net()
    net.input(np.array([1, 0, 1]), "x")
    words = {"keys_int64s": [0, 1], "values_strings": ["c*/at", 'd"ög'], "domain": "ai.onnx.ml"}
    net.LabelEncoder("x", **words)
    model = net.model()
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    loaded = mlfc.load(exported(mlfc.build(model), tmp_path / "model.so"))
    assert loaded.run(net.feeds)["t0"].tolist() == ['d"ög', "c*/at", 'd"ög']


def test_models_of_one_name_live_side_by_side_even_from_one_path(tmp_path):
    first = mlfc.load(exported(scaling(2), tmp_path / "model.so"))
    second = mlfc.load(exported(scaling(3), tmp_path / "model.so"))
    third = mlfc.load(exported(scaling(4, target="c"), tmp_path / "other.so"))
    assert [scaled(x) for x in (first, second, third)] == [2, 3, 4]


def test_threads_follow_the_model_that_runs_and_end_with_the_last(dense, dense_library, tmp_path):
    path = exported(dense_library, tmp_path / "model.so")

    def threads():
        return {x.id for x in psutil.Process().threads()}

    before, models = threads(), {n: mlfc.load(path, threads=n) for n in (3, 1)}
    for count in (3, 1, 3):
        models[count].run(dense.feeds)
        assert len(threads() - before) == count - 1
    del models
    assert threads() <= before


def test_threads_and_forked_children_share_one_model(dense, dense_library, tmp_path):
    model = mlfc.load(exported(dense_library, tmp_path / "model.so"), threads=2)
    feeds = [{"x": normal(4, 40, seed=n)} for n in range(8)]
    expected = [model.run(x)["t2"] for x in feeds]
    with ThreadPoolExecutor(4) as pool:
        results = [x["t2"] for x in pool.map(model.run, feeds * 20)]
    np.testing.assert_array_equal(results, expected * 20)
    if not (child := os.fork()):
        is_right = np.array_equal(model.run(feeds[0])["t2"], expected[0])
        os._exit(not (is_right and psutil.Process().num_threads() == 2))
    assert os.waitpid(child, 0)[1] == 0


TWO_MODELS = """
#include <stdio.h>
#include "twice.h"
#include "thrice.h"

int main(void) {
  float x[4] = {1, 2, 3, 4}, y[4], z[4];
  struct tvmgen_twice_inputs first = {x};
  struct tvmgen_twice_outputs middle = {y};
  struct tvmgen_thrice_inputs second = {y};
  struct tvmgen_thrice_outputs last = {z};
  if (tvmgen_twice_set_threads(2) || !tvmgen_twice_set_threads(0)) return 1;
  if (tvmgen_twice_run(&first, &middle) || tvmgen_thrice_run(&second, &last)) return 2;
  return printf("%g%s", (double)z[3], tvmgen_twice_error()) < 0;
}
"""


def test_a_c_program_links_two(tmp_path):
    paths = [
        exported(scaling(factor, name=name), tmp_path / f"{name}.so")
        for name, factor in (("twice", 2), ("thrice", 3))
    ]
    (tmp_path / "main.c").write_text(TWO_MODELS)
    subprocess.run([tool("gcc"), *STRICT_C, "main.c", *paths], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]) == b"24"


def test_refusals(dense, dense_library, tmp_path):
    with pytest.raises(mlfc.OptionError, match=r"ends in \.so"):
        dense_library.export(tmp_path / "model.dll")
    with pytest.raises(mlfc.OptionError, match="AOT executor with the C interface"):
        mlfc.build(dense.model(), executor="graph").export(tmp_path / "model.so")
    with pytest.raises(mlfc.OptionError, match="one model"):
        mlfc.export([dense_library, scaling(2, name="other")], tmp_path / "model.so")
    assert list(tmp_path.iterdir()) == []

    data = exported(dense_library, tmp_path / "model.so").read_bytes()
    (tmp_path / "short.so").write_bytes(data[:-100])
    with pytest.raises(mlfc.ArchiveError, match="cut short"):
        mlfc.load(tmp_path / "short.so")
    with pytest.raises(mlfc.ArchiveError, match="mlfc did not write"):
        mlfc.load(np._core._multiarray_umath.__file__)
    with pytest.raises(mlfc.OptionError, match="'default'"):
        mlfc.load(tmp_path / "model.so", name="other")
