"""Archives as C programs use them: every interface, both back ends, and nothing but the archive."""

import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import mlfc
from tests.backends import STRICT_C
from tests.c_programs import FORMS, SANITIZED, driver, link, unpack
from tests.external import tool
from tests.models import Net, assert_same, check, i64, normal, reference
from tests.random_models import random_model
from tests.sampling import FULL, sample, seeds

each_target = pytest.mark.parametrize("target", ["c", "llvm"])
each_form = pytest.mark.parametrize("form", FORMS)


def network():
    """Borders, tails, a check, and more outputs than a struct returns in registers."""
    net = Net()
    image = net.input(normal(1, 3, 7, 9))
    x = net.Relu(net.Conv(image, normal(5, 3, 3, 3), normal(5), pads=[1] * 4))
    x = net.MaxPool(net.Conv(x, normal(5, 1, 3, 3), group=5), kernel_shape=[2, 2])
    rows = net.Softmax(net.MatMul(net.Reshape(x, i64(5, 24)), normal(24, 301)))
    picked = net.Gather(rows, net.input(i64(4, -1, 0)))
    return net.model(
        picked, net.Less(image, np.float32(0)), net.ReduceMax(x, keepdims=0)
    ), net.feeds


def assert_stays_in_bounds(folder, model, feeds, form, target, **options):
    expected = reference(model, feeds)
    if target.startswith("c"):
        program = driver(folder, model, form, *SANITIZED, target=target, **options)
        assert_same(program.run(feeds), expected)
    else:
        program = driver(folder, model, form, target=target, threads=2, **options)
        for end in ("start", "end"):
            assert_same(program.run(feeds, FENCE=end), expected)
    return program


@each_target
@each_form
def test_each_interface_in_exactly_the_stated_memory(tmp_path, form, target):
    model, feeds = network()
    program = assert_stays_in_bounds(tmp_path, model, feeds, form, target)
    failed = program.start({**feeds, "x1": i64(0, 5, 0)})
    assert "Gather" in program.module.faults[failed.returncode]
    if target == "c":
        sources = sorted(path.name for path in tmp_path.glob("codegen/host/src/*"))
        assert sources == ["default_lib0.c", "default_lib1.c"]


@pytest.mark.parametrize("form", ["caller", "io_in_workspace", "graph"])
def test_one_byte_less_is_too_little(tmp_path, form):
    net = Net()
    net.MatMul(net.MatMul(net.input(normal(4, 8)), normal(8, 12)), normal(12, 4))
    program = driver(tmp_path, net.model(), form, *SANITIZED, target="c")
    assert b"heap-buffer-overflow" in program.start(net.feeds, STINT="1").stderr


@pytest.mark.slow
@each_target
@pytest.mark.parametrize("seed", seeds(6, 200))
def test_random_models_in_exactly_the_stated_memory(tmp_path, seed, target):
    form = ["caller", "graph", "io_in_workspace"][seed % 3]
    assert_stays_in_bounds(tmp_path, *random_model(20_000 + seed), form, target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(6, 300))
def test_random_models_draw_no_warning(tmp_path, seed):
    model, _ = random_model(30_000 + seed)
    options = [FORMS[form] for form in ("static", "graph", "packed")][seed % 3]
    unpack(
        tmp_path, mlfc.build(model, target=("c", "c -checks=0", "c -checks=1")[seed % 3], **options)
    )
    for compiler in ("gcc", "clang"):
        flags = *STRICT_C, "-pedantic", "-O2", "-c", "-Icodegen/host/include"
        sources = tmp_path.glob("codegen/host/src/*.c")
        subprocess.run([tool(compiler), *flags, *sources], cwd=tmp_path, check=True)


@each_form
def test_c_needs_no_heap_and_keeps_weights_constant(tmp_path, form):
    unpack(tmp_path, mlfc.build(network()[0], target="c", **FORMS[form]))
    sources = [*tmp_path.glob("codegen/host/src/*.c"), *tmp_path.glob("runtime/src/*.c")]
    includes = "-Icodegen/host/include", "-Iruntime/include"
    command = [tool("clang"), *STRICT_C, "-pedantic", *includes, "-r", "-fno-pic", *sources]
    subprocess.run([*command, "-o", "all.o"], cwd=tmp_path, check=True)
    symbols = subprocess.check_output([tool("nm"), "all.o"], cwd=tmp_path, text=True)
    assert not re.search(r" U (\w*alloc\w*|free|TVM\w*)", symbols)
    assert set(re.findall(r" [bBdD] (\w+)", symbols)) <= {"workspace", "last_error"}


TINY = [(n, t, e) for n in ("ad", "kws", "resnet8", "vww") for t in ("c", "llvm") for e in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target", "graph"), TINY if FULL else [*TINY[1:4], *TINY[4::5]])
def test_mlperf_tiny(shared, tmp_path, name, target, graph):
    source, form = shared / "tiny" / f"{name}_f32.onnx", "graph" if graph else "static"
    program = driver(tmp_path, source, form, "-O1", target=target)
    model = mlfc.load(tmp_path / "model.tar")
    with np.load(source.with_suffix(".npz")) as samples:
        for x, y in sample(zip(samples["input"], samples["onnxruntime"], strict=True), 4):
            feeds, expected = {model.inputs[0].name: x[None]}, {model.outputs[0].name: y[None]}
            assert_same(model.run(feeds), expected)
            assert_same(program.run(feeds), expected)


@each_form
def test_aarch64(tmp_path, form):
    model, feeds = network()
    options = {"target": "llvm -mtriple=aarch64-linux-gnu", "threads": 2}
    program = driver(tmp_path, model, form, "-static", compiler="aarch64-linux-gnu-gcc", **options)
    assert_same(program.run(feeds, tool("qemu-aarch64")), reference(model, feeds))


HOSTILE = [
    *("int", "1st", "*/", '"', "back\\slash", "a.b", "a_b", "A_B", "输入", "new\nline", "??/"),
    *("workspace", "args", "read_data", "p0000000", "__unused", "%s", "long" * 40, "long" * 41),
]


@pytest.mark.parametrize("target", ["c -checks=1", "llvm"])
@pytest.mark.parametrize("form", ["static", "packed", "graph"])
def test_names_stay_text(tmp_path, form, target):
    net = Net()
    total = net.constant(normal(3))
    for number, name in enumerate(HOSTILE):
        total = net.Sub(net.input(normal(3, seed=number), name), total, name=name)
    net.Gather(total, net.input(i64(2, 0), "class"), name='*/ "\\')
    net.nodes[-1].output[0] = "a-b"
    program = driver(tmp_path, net.model(), form, target=target, name='9 */ "Ünï' + "x" * 53)
    expected = reference(net.model(), net.feeds)
    assert_same(program.run(net.feeds), expected)
    if target == "llvm":
        assert_same(mlfc.load(tmp_path / "model.tar").run(net.feeds), expected)


@each_target
@pytest.mark.parametrize("executor", ["aot", "graph"])
def test_every_bit_of_a_literal_survives(target, executor):
    net, outputs, expected = Net(), [], []
    never = net.input(np.array([False]))
    for dtype in (np.float32, np.float64):
        info = np.finfo(dtype)
        finite = [-0.0, 0.1, 1 / 3, info.max, info.smallest_subnormal, 1 + info.eps]
        x = net.input(np.ones(1, dtype))
        for values in (
            finite,
            [np.inf, -np.inf, 0.1],
            [np.nan, -np.nan, 0.1],
            np.nan,
            -np.inf,
            0.1,
        ):
            expected.append(np.array(values, dtype))
            outputs.append(net.Where(never, x, expected[-1]))
    model = mlfc.load(mlfc.build(net.model(*outputs), target=target, executor=executor))
    assert [x.tobytes() for x in model.run(net.feeds).values()] == [x.tobytes() for x in expected]


def test_the_header_works_from_cpp(tmp_path):
    net = Net()
    net.Neg(net.input(np.float32([3]), "class"))
    unpack(tmp_path, mlfc.build(net.model(), target="c"))
    (tmp_path / "main.cc").write_text("""
        #include "mlfc_graph.h"
        #include "tvmgen_default.h"
        int main() {
          float x = 3, y = 0;
          tvmgen_default_inputs inputs{&x};
          tvmgen_default_outputs outputs{&y};
          return tvmgen_default_run(&inputs, &outputs) || y != -3 || *TVMGetLastError();
        }
    """)
    flags = "-Wall", "-Wextra", "-Werror", "-Icodegen/host/include", "-Iruntime/include"
    subprocess.run([tool("clang"), *flags, "-c", "main.cc"], cwd=tmp_path, check=True)
    subprocess.run([link(tmp_path, "main.o")], check=True)


@each_target
def test_modules_link_into_one_program(tmp_path, target):
    libraries = []
    for scale, name in enumerate(["static", "packed", "packed_caller", "graph"], start=2):
        net = Net()
        net.Mul(net.input(normal(2)), np.float32([scale, 0]))
        libraries.append(mlfc.build(net.model(), target=target, name=name, **FORMS[name]))
    unpack(tmp_path, *libraries)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "mlfc_packed.h"
        #include "tvmgen_static.h"
        const mlfc_module *tvmgen_packed_system_lib(void), *tvmgen_graph_system_lib(void);
        int main(void) {
          float x[] = {1, 1}, y[2], weights[] = {5, 0};
          int64_t shape = 2;
          mlfc_tensor in = {x, 1, 0, 1, 2, 32, 1, &shape, NULL, 0}, out = in, w = in;
          out.data = y, w.data = weights;
          mlfc_value two[] = {{.handle = &in}, {.handle = &out}};
          mlfc_value three[] = {{.handle = &in}, {.handle = &w}, {.handle = &out}};
          int codes[] = {7, 7, 7};
          tvmgen_static_run(&(struct tvmgen_static_inputs){x}, &(struct tvmgen_static_outputs){y});
          printf("%g ", y[0]);
          tvmgen_packed_system_lib()->registry->functions[1](two, codes, 2, NULL, NULL, NULL);
          printf("%g ", y[0]);
          tvmgen_graph_system_lib()->registry->functions[0](three, codes, 3, NULL, NULL, NULL);
          printf("%g", y[0]);
          return !TVMSystemLibEntryPoint();
        }
    """)
    assert subprocess.check_output([link(tmp_path, "main.c")]) == b"2 3 5"


def test_packed_c_takes_bare_data_pointers(tmp_path):
    """As MLonMCU calls it: with no count, no type codes, and nothing but `data` in a tensor."""
    net = Net()
    net.Neg(net.input(normal(1)))
    unpack(tmp_path, mlfc.build(net.model(), target="c", interface="packed"))
    (tmp_path / "main.c").write_text("""
        #include "mlfc_packed.h"
        mlfc_packed_function tvmgen_default_run;
        int main(void) {
          float x = 3, y = 0;
          void *in = &x, *out = &y;
          mlfc_value args[] = {{.handle = &in}, {.handle = &out}};
          return tvmgen_default_run(args, NULL, 0, NULL, NULL, NULL) || y != -3;
        }
    """)
    subprocess.run([link(tmp_path, "main.c", "-fsanitize=address")], check=True)


def awkward_models():
    net = Net()
    yield "no inputs", net.model(net.Add(normal(2), normal(2, seed=1))), net.feeds
    net = Net()
    x, flag = net.input(normal(1, 2, 1, 3, 2, 1, 2, 2)), net.input(np.array(True))
    net.input(normal(2), "unread")
    yield "ranks", net.model(net.Where(flag, x, normal(2)), net.Not(flag), x), net.feeds
    net = Net()
    empty = net.MatMul(net.input(normal(3, 2)), normal(2, 0))
    yield "empty", net.model(net.MatMul(empty, net.input(normal(0, 4))), net.Neg("x1")), net.feeds
    net = Net()
    x = net.Cast(net.Add(net.input(np.int8([1, 2, 3])), np.int8([4, 5, 6])), to=11)
    yield "mixed widths", net.model(net.Where(np.bool_([1, 0, 1]), x, np.ones(3) / 7)), net.feeds


AWKWARD = {name: (model, feeds) for name, model, feeds in awkward_models()}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("form", ["io_in_workspace", "packed_caller", "graph"])
def test_awkward_models(tmp_path, name, form):
    assert_stays_in_bounds(tmp_path, *AWKWARD[name], form, "c -checks=1")
    check(*AWKWARD[name], **FORMS[form])


@pytest.mark.slow
def test_builds_repeat_whatever_the_hash_seed(tmp_path):
    onnx.save(network()[0], tmp_path / "m.onnx")
    script = """
import sys, mlfc
for target in ("c", "llvm"):
    forms = {}, {"executor": "graph"}, {"interface": "packed"}
    built = [mlfc.build("m.onnx", target=target, name=f"m{n}", **x) for n, x in enumerate(forms)]
    mlfc.export(built, f"{sys.argv[1]}/{target}.tar")
    mlfc.build("m.onnx", target=target, executor="none").export(f"{sys.argv[1]}/{target}-bare.tar")
"""
    results = []
    for seed in ("1", "2"):
        (tmp_path / seed).mkdir()
        environment = {**os.environ, "SOURCE_DATE_EPOCH": "1700000000", "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", script, seed]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        results.append({path.name: path.read_bytes() for path in (tmp_path / seed).iterdir()})
    assert len(results[0]) == 4 and results[0] == results[1]
