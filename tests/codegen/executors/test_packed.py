"""The packed API: what its functions check, and calls of them from TIR."""

import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import mlfc
from mlfc.codegen.executors.packed import make_packed, registry
from mlfc.codegen.options import Options
from mlfc.codegen.registry import backend_for
from mlfc.runtime.code import load_code
from mlfc.runtime.graph import PackedFunction
from mlfc.target import parse_target
from mlfc.tir.dtype import FLOAT32, INT32, INT64
from mlfc.tir.expr import ZERO, Buffer, Var, address, const
from mlfc.tir.passes.packed_api import return_value
from mlfc.tir.passes.packed_calls import call_packed
from mlfc.tir.stmt import NOTHING, Evaluate, For, Function, If, Let, Return, Store, seq
from tests.backends import STRICT_C
from tests.c_programs import unpack
from tests.external import tool
from tests.models import Net, normal

CHECKED = ["llvm", "c", "c -checks=1"]


def compiled(target, *functions, labels=None):
    """The code of the functions, packed."""
    net = Net()
    net.Neg(net.input(normal(1)))
    module = mlfc.build(net.model(), target=target, executor="graph").module
    options = Options(parse_target(target), "default", 1)
    backend = backend_for(options)
    packed = make_packed(functions, labels or {}, backend, options)
    files = backend.code(registry(packed, options), {}, packed, {}).files
    module = replace(module, files={**module.files, **files})
    return load_code(module, [function.name for function in functions], 1)


def tensor(array, **changes):
    """The arrays to keep alive, of which the first is a DLTensor by DLPack's own offsets."""
    fields = {"data": array.ctypes.data, "device": 1, "id": 0, "rank": array.ndim, "code": 2}
    fields |= {"bits": 32, "lanes": 1, "shape": array.shape, "strides": None, "offset": 0}
    fields |= changes
    kept = {name: np.int64(fields[name]) for name in ("shape", "strides") if fields[name]}
    fields |= {name: kept[name].ctypes.data if name in kept else 0 for name in ("shape", "strides")}
    return np.frombuffer(struct.pack("=QiiiBBHQQQ", *fields.values()), np.int64), kept


def invoke(code, name, values, codes, count=None):
    """The status, the bytes of the result, and its type code."""
    values, codes = np.int64([*values, 0]), np.int32([*codes, -1])
    count = len(values) - 1 if count is None else count
    places = [array.ctypes.data for array in (values, codes, values[-1:], codes[-1:])]
    status = PackedFunction(code[name])(*places[:2], count, *places[2:], None)
    return status, values[-1:].tobytes(), codes[-1]


X, V = normal(2, 1, 3), normal(6)


@pytest.fixture(scope="module", params=CHECKED)
def checked(request):
    a, b = Buffer("a", X.shape, FLOAT32), Buffer("b", X.shape, FLOAT32)
    function = Function("f", (a, b, Var("n", INT32)), NOTHING)
    return compiled(request.param, function, labels={b: 'the "*/ 输入'})


def call_with(code, /, codes=(7, 7, 0), count=None, **changes):
    good, bad = tensor(X), tensor(X, **changes)
    return invoke(code, "f", [good[0].ctypes.data, bad[0].ctypes.data, 0], codes, count)[0]


@pytest.mark.parametrize(
    "changes",
    [{}, {"codes": (13, 3, 0)}, {"strides": (3, 3, 1)}, {"strides": (3, 99, 1)}],
)
def test_right_arguments_pass(checked, changes):
    assert call_with(checked, **changes) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codes": (7, 11, 0)}, "have the type code of a tensor"),
        ({"rank": 2}, "have rank 3"),
        ({"code": 0}, "have dtype float32"),
        ({"bits": 64}, "have dtype float32"),
        ({"lanes": 257}, "have dtype float32"),
        ({"shape": (2, 1, 4)}, "have shape [2, 1, 3]"),
        ({"shape": (2 + 2**32, 1, 3)}, "have shape [2, 1, 3]"),
        ({"shape": None}, "have shape [2, 1, 3]"),
        ({"strides": (1, 1, 2)}, "have dense strides"),
        ({"offset": 4}, "have a byte offset of 0"),
        ({"device": 2}, "have device type 1"),
        ({"id": 1}, "have the device id of the other tensors"),
        ({"data": 0}, "have data"),
    ],
)
def test_a_wrong_tensor_is_named(checked, changes, message):
    assert call_with(checked, **changes) == -1
    assert checked.last_error().decode() == f"""f: argument 1 ('the "*/ 输入') must {message}"""


def test_other_wrong_arguments(checked):
    assert call_with(checked, count=2) == -1
    assert checked.last_error() == b"f takes 3 arguments"
    assert call_with(checked, codes=(7, 7, 2)) == -1
    assert checked.last_error() == b"f: argument 2 ('n') must have the type code 0"
    assert invoke(checked, "f", [0, 0, 0], [4, 4, 0])[0] == -1
    assert checked.last_error() == b"f: argument 0 ('a') must not be null"
    assert PackedFunction(checked["f"])(None, None, 3, None, None, None) == -1


@pytest.fixture(scope="module", params=[*CHECKED, "c -checks=0"])
def negate(request):
    a, b, last = Buffer("a", V.shape, FLOAT32), Buffer("b", V.shape, FLOAT32), (const(5),)
    return request.param, compiled(request.param, Function("f", (a, b), Store(b, last, -a[last])))


BARE = {"rank": 0, "shape": None}
ZEROED = {**BARE, "code": 0, "bits": 0, "lanes": 0, "device": 0}


@pytest.mark.parametrize(
    ("changes", "codes", "count", "accepted"),
    [
        ({}, (7, 7), 2, [*CHECKED, "c -checks=0"]),
        ({**BARE, "code": 99, "bits": 99}, (99, 99), 0, ["c", "c -checks=0"]),
        (ZEROED, (7, 7), 2, ["c", "c -checks=0"]),
        (ZEROED, (99, 99), 99, ["c -checks=0"]),
        ({**BARE, "offset": 4}, (7, 7), 0, ["c -checks=0"]),
        (BARE, (7, 7), 2, ["c -checks=0"]),
        ({"shape": (3,)}, (7, 7), 0, ["c -checks=0"]),
    ],
    ids=["whole", "mlonmcu", "zeroed", "garbage", "bare-offset", "scalar", "short-uncounted"],
)
def test_callers_that_state_only_the_data(negate, changes, codes, count, accepted):
    (target, code), result = negate, np.zeros_like(V)
    arguments = tensor(V, **changes), tensor(result, **changes)
    status = invoke(code, "f", [x[0].ctypes.data for x in arguments], codes, count)[0]
    assert (status, result[5]) == ((0, -V[5]) if target in accepted else (-1, 0))


@pytest.mark.parametrize("negate", CHECKED, indirect=True)
def test_misaligned_data_is_used_rightly_or_refused(negate):
    (target, code), result = negate, np.zeros_like(V)
    odd = np.frombuffer(bytes(1) + V.tobytes(), np.float32, offset=1).reshape(V.shape)
    arguments = tensor(odd), tensor(result)
    status = invoke(code, "f", [x[0].ctypes.data for x in arguments], (7, 7))[0]
    assert (status, result[5]) == ((0, -V[5]) if target == "llvm" else (-1, 0))


SHORT_OUTPUT = """
#include "mlfc_packed.h"
mlfc_packed_function tvmgen_default_run;
int main(void) {
  float x[4] = {1, 2, 3, 4}, y[4] = {0};
  int64_t whole = 4, part = 2;
  mlfc_tensor a = {x, 1, 0, 1, 2, 32, 1, &whole, NULL, 0};
  mlfc_tensor b = {y, 1, 0, 1, 2, 32, 1, &part, NULL, 0};
  mlfc_value args[2];
  int codes[2] = {7, 7};
  args[0].handle = &a, args[1].handle = &b;
  if (tvmgen_default_run(args, codes, 2, NULL, NULL, NULL) != -1 || y[3] != 0) return 1;
  part = 4;
  return tvmgen_default_run(args, codes, 2, NULL, NULL, NULL) || y[3] != -4;
}
"""


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_c_refuses_a_short_output_and_needs_no_runtime(tmp_path, compiler):
    net = Net()
    net.Neg(net.input(normal(4)))
    unpack(tmp_path, mlfc.build(net.model(), target="c", interface="packed"))
    (tmp_path / "main.c").write_text(SHORT_OUTPUT)
    sources = "main.c", *tmp_path.glob("codegen/host/src/*.c")
    command = [tool(compiler), *STRICT_C, "-Iruntime/include", *sources, "-lm", "-o", "main"]
    subprocess.run(command, cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "main"], check=True)


def test_the_device_type_is_the_targets(monkeypatch):
    monkeypatch.setattr(Options, "device_type", 4)
    code = compiled("llvm", Function("f", (Buffer("a", X.shape, FLOAT32),), NOTHING))
    for device, status in ((4, 0), (1, -1)):
        argument = tensor(X, device=device)
        assert invoke(code, "f", [argument[0].ctypes.data], [7])[0] == status


@pytest.mark.parametrize("target", [*CHECKED, "c -checks=0"])
def test_packed_calls_nest(target):
    a, b, x, y, z = (Var(name, INT64) for name in "abxyz")
    too_large = If(a > 1000, Return(const(7, INT32)))
    pair = Function("pair", (a, b), seq(too_large, return_value(a * 10 + b)))

    def paired(*args):
        return call_packed("pair", INT64, *(x + const(0, INT64) for x in args))

    inner = Let(z, paired(paired(y, 4), paired(x, 5)), return_value(z + paired(x, y)))
    outer = Function("outer", (a,), Let(x, paired(a, 2), Let(y, paired(3, x), inner)))
    code = compiled(target, pair, outer)
    # x = 12, y = 42, z = 424 * 10 + 125
    assert invoke(code, "outer", [1], [0]) == (0, np.int64(4365 + 162).tobytes(), 0)
    assert invoke(code, "outer", [20], [0])[0] == 7


@pytest.mark.parametrize("target", [*CHECKED, "c -checks=0"])
def test_packed_calls_pass_tensors_and_floats(target):
    data, step, i = Buffer("data", (3,), FLOAT32), Var("step", FLOAT32), Var("i")
    bump = seq(Store(data, (ZERO,), data[0] + step), return_value(data[0]))
    bumped = call_packed("bump", FLOAT32, address(data), const(0.5, FLOAT32))
    loop = For(i, const(1), const(3), Store(data, (i,), bumped))
    body = seq(Evaluate(bumped), loop, return_value(bumped))
    code = compiled(target, Function("bump", (data, step), bump), Function("f", (data,), body))
    array = np.float32([1, 0, 0])
    argument = tensor(array)
    assert invoke(code, "f", [argument[0].ctypes.data], [7]) == (0, np.float64(3).tobytes(), 2)
    assert array.tolist() == [3, 2, 2.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "c -checks=maybe"}, "-checks is 'maybe'"),
        ({"interface": "packed", "io_in_workspace": True}, "use the C interface"),
        ({"executor": "graph", "workspace": "caller"}, "use the AOT executor"),
    ],
)
def test_options_that_do_not_combine(options, message):
    with pytest.raises(mlfc.OptionError, match=message):
        mlfc.build(b"", **options)
