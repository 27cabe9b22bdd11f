"""Sizes of inputs that have no name, are -1, or share a name although they differ."""

import numpy as np
import onnx
import pytest
from typer import BadParameter

import mlfc
from mlfc.cli import main
from mlfc.cli.shapes import parse_shapes
from mlfc.mlf.header import render_header
from mlfc.tune import extract_tasks
from tests.frontend.onnx.open_sizes import parsed, serves
from tests.models import normal

SOME = range(1, 9)


def stem(size):
    shape = f"[{size}, 2, {size}, {size}]"
    body = "f = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)  y = Relu(f)"
    values = "<float[-1, 3, -1, -1] f>"
    return parsed(f"(float{shape} x) => (y) {values} {{ {body} }}", w=normal(3, 2, 3, 3))


def joined(a, b):
    return parsed(f"(float[{a}] a, float[{b}] b) => (y) {{ y = Concat<axis = 0>(a, b) }}")


@pytest.mark.parametrize("size", ["-1", "?", "None"])
def test_shapes_fix_sizes_whatever_they_are_called(size):
    serves(stem(size), [[normal(1, 2, 7, 10)]], shapes={"x": (1, 2, 7, 10)})


@pytest.mark.parametrize(("size", "target"), [("-1", "llvm"), ("?", "c"), ("None", "llvm")])
def test_each_range_in_shapes_is_a_size_of_its_own(size, target):
    runs = [[normal(1, 2, 7, 3)], [normal(2, 2, 1, 8)]]
    model = serves(stem(size), runs, shapes={"x": (range(1, 3), 2, SOME, SOME)}, target=target)
    assert (model.inputs[0].shape, model.inputs[0].dims) == (
        (2, 2, 8, 8),
        ("x_0", None, "x_2", "x_3"),
    )
    with pytest.raises(mlfc.InputError, match=r"'x_3' is 9 .* 1 to 8.* shapes="):
        model.run({"x": normal(1, 2, 3, 9)})


def test_the_header_calls_a_size_after_its_input_and_axis():
    header = render_header(
        mlfc.build(joined("?", "a_0"), shapes={"a": [SOME], "b": [range(3)]}).module
    )
    assert "int64_t a_0_1; /* 1 to 8, set by the caller */" in header
    assert "int64_t a_0; /* 0 to 2, set by the caller */" in header


@pytest.mark.parametrize(
    "options",
    [
        {"shapes": {"a": (2,), "b": (5,)}},
        {"shapes": {"a": (SOME,), "b": (SOME,)}},
        {"shapes": {"a": (2,), "b": (SOME,)}},
        {"shapes": {"a": (2,)}, "dims": {"n": SOME}},
        {"shapes": {"a": (range(2, 3),)}, "dims": {"n": 5}},
    ],
)
def test_two_inputs_may_differ_under_one_name(options):
    serves(joined("n", "n"), [[normal(2), normal(5)]], **options)


@pytest.mark.parametrize("dims", [{}, {"n": SOME}])
def test_a_range_keeps_a_name_that_other_inputs_then_share(dims):
    model = serves(joined("n", "n"), [[normal(3), normal(3)]], shapes={"a": (SOME,)}, dims=dims)
    assert [x.dims for x in model.inputs] == [("n",), ("n",)]


def test_a_name_with_two_sizes_settles_no_other_input():
    text = "(float[n, n] a, float[2, n] b) => (y) { y = Concat<axis = 0>(a, b) }"
    with pytest.raises(mlfc.OptionError, match=r"dimension 1 of the input 'b'.*shapes="):
        mlfc.build(parsed(text), shapes={"a": (2, 3)})


def test_a_run_checks_unnamed_sizes_that_must_agree():
    text = "(float[?, ?] a, float[?, 3] b) => (y) { y = MatMul(a, b) }"
    shapes = {"a": (2, SOME), "b": (SOME, 3)}
    model = serves(parsed(text), [[normal(2, n), normal(n, 3)] for n in (1, 8)], shapes=shapes)
    with pytest.raises(mlfc.InputError, match=r"must be equal.*MatMul"):
        model.run({"a": normal(2, 1), "b": normal(5, 3)})


def test_an_input_of_unknown_rank_takes_ranges():
    model = parsed("(float[] x) => (y) { y = Relu(x) }")
    serves(model, [[normal(3, 2)], [normal(0, 2)]], shapes={"x": (range(4), np.int64(2))})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"shapes": {"a": (range(5, 2), 2)}},
            r"a dimension of 'a' is range\(5, 2\); give one such",
        ),
        ({"shapes": {"a": (range(2, 9, 2), 2)}}, "give one such as"),
        ({"shapes": {"a": (range(-1, 9), 2)}}, "give one such as"),
        ({"shapes": {"a": (1, SOME)}}, r"declares 'a' as \[n,2\], so it cannot be \[1,1..8\]"),
        ({"shapes": {"a": (SOME,)}}, "declares 'a'"),
        ({"shapes": {"b": (SOME,)}}, "shapes names 'b'"),
        ({"shapes": {"a": ("n", 2)}, "dims": {"n": SOME}}, "whole number"),
        ({"shapes": {"a": (3, 2)}, "dims": {"n": SOME}}, "'n' is 1..8 in dims and 3 in the shape"),
        ({"shapes": {"a": (SOME, 2)}, "dims": {"n": 3}}, "'n' is 3 in dims and 1..8"),
        ({"shapes": {"a": (SOME, 2)}, "dims": {"m": 3}}, "dims names 'm'"),
        ({"shapes": {"a": (SOME, 2)}, "constants": {"a": normal(3, 2)}}, "both name 'a'"),
        ({"shapes": {"a": (3, 2)}, "bounds": {"y": (SOME, 2)}}, "whole number"),
    ],
)
def test_a_wrong_range(options, message):
    with pytest.raises(mlfc.OptionError, match=message):
        mlfc.build(parsed("(float[n, 2] a) => (y) { y = Relu(a) }"), **options)


def test_ranges_on_the_command_line():
    assert parse_shapes(["x:0:[1,3,32:1280, 0 : 4] y:(2:2)"]) == {
        "x:0": (1, 3, range(32, 1281), range(5)),
        "y": (range(2, 3),),
    }
    for text in ("x:[4:2]", "x:[1:]", "x:[:4]", "x:[1:2:3]", "x:[-1:4]"):
        with pytest.raises(BadParameter, match="LOW:HIGH"):
            parse_shapes([text])


def test_verify_and_tune_take_ranges(tmp_path, capsys):
    text = """(float[n, n] x) => (y) <float[n, n] a, float[n, n] b, float[n, n] c, float[n, n] d> {
        a = Relu(x)  b = Concat<axis = 0>(a, a)  c = Neg(b)  d = Exp(c)  y = Abs(d) }"""
    onnx.save(parsed(text), tmp_path / "m.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["verify", str(tmp_path / "m.onnx"), "--input-shapes", "x:[4:9,4:12]"])
    assert "agrees" in capsys.readouterr().out
    assert extract_tasks(stem("-1"), shapes={"x": (1, 2, SOME, SOME)})
