"""Programs that call a module in the ways of TVM's templates, demos and executors."""

import json
import subprocess

import pytest

import mlfc
from mlfc.mlf import read_params
from tests.backends import STRICT_C
from tests.c_programs import driver, parse_outputs, raw_inputs, unpack
from tests.external import tool
from tests.models import Net, assert_same, normal, reference

CRT = [
    "runtime/src/runtime/crt/common/crt_backend_api.c",
    "runtime/src/runtime/crt/memory/stack_allocator.c",
]
PRELUDE = """
#include <stdint.h>
#include <stdio.h>
static float x[64 * 4], y[64 * 2];
static int run(void);
int main(void) {
  if (!fread(x, sizeof x, 1, stdin) || run() || run()) return 1;
  return !fwrite(y, sizeof y, 1, stdout);
}
"""


@pytest.fixture(scope="module")
def net():
    """Its workspace is far larger than its input and its output."""
    net = Net()
    hidden = net.Relu(net.MatMul(net.input(normal(64, 4), "x"), normal(4, 64)))
    net.MatMul(net.Softmax(hidden, axis=0), normal(64, 2))
    return net


def build(folder, net, **options):
    library = mlfc.build(net.model(), threads=1, **options)
    unpack(folder, library)
    return library.module


def check(folder, net, module, source, *flags):
    """Runs `source` with the module's code alone, and gives the bytes of the program's RAM."""
    (folder / "main.c").write_text(PRELUDE + source)
    code = sorted(folder.glob("codegen/host/*/*.[co]"))
    command = [tool("gcc"), *STRICT_C, *flags, "main.c", *code, "-lm", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    data = subprocess.check_output([folder / "main"], input=raw_inputs(module, net.feeds))
    assert_same(parse_outputs(module, data), reference(net.model(), net.feeds))
    return int(subprocess.check_output([tool("size"), folder / "main"]).split()[8])


BARE_MAIN = """
int32_t tvmgen_default___tvm_main__(void* input, void* output, void* garbage);
static int run(void) { return tvmgen_default___tvm_main__(x, y, (void*)8); }
"""


@pytest.mark.parametrize("target", ["c", "llvm"])
@pytest.mark.parametrize("options", [{}, {"interface": "packed"}, {"workspace": "allocated"}])
def test_tvm_main_takes_only_the_ports_and_needs_no_header(tmp_path, net, target, options):
    """So the Arduino template has it. What it leaves in the next register is anything."""
    module = build(tmp_path, net, target=target, **options)
    check(tmp_path, net, module, BARE_MAIN, "-Iruntime/include", "runtime/src/mlfc_error.c")


DEMO = """
#include <tvm/runtime/c_runtime_api.h>
#include <tvm/runtime/crt/logging.h>
#include <tvm/runtime/crt/stack_allocator.h>
#include "tvmgen_default.h"
static uint8_t memory[TVMGEN_DEFAULT_WORKSPACE_SIZE + 1]
    __attribute__((aligned(TVM_RUNTIME_ALLOC_ALIGNMENT_BYTES)));
static tvm_workspace_t arena;
tvm_crt_error_t TVMPlatformMemoryAllocate(size_t size, DLDevice device, void** block) {
  if (device.device_type != kDLCPU) return kTvmErrorFunctionCallNotImplemented;
  return StackMemoryManager_Allocate(&arena, size, block);
}
tvm_crt_error_t TVMPlatformMemoryFree(void* block, DLDevice device) {
  (void)device;
  return StackMemoryManager_Free(&arena, block);
}
static int run(void) {
  struct tvmgen_default_inputs inputs = {.x = x};
  struct tvmgen_default_outputs outputs = {.output = y};
  if (!arena.workspace) {
#ifdef TVMGEN_DEFAULT_WORKSPACE_ALLOCATED
    StackMemoryManager_Init(&arena, memory, 100);
    if (tvmgen_default_run(&inputs, &outputs) != -1) return 1;
#endif
    StackMemoryManager_Init(&arena, memory + 1, TVMGEN_DEFAULT_WORKSPACE_SIZE);
  }
  return tvmgen_default_run(&inputs, &outputs);
}
"""


@pytest.mark.parametrize(
    ("target", "workspace", "copies"),
    [
        ("c", "static", 2),
        ("c", "allocated", 1),
        ("c -workspace-byte-alignment=256", "allocated", 1),
    ],
)
def test_a_demo_with_an_arena_builds_from_the_archive(tmp_path, net, target, workspace, copies):
    module = build(tmp_path, net, target=target, workspace=workspace, output_names="tvm")
    ram = check(tmp_path, net, module, DEMO, "-Iruntime/include", "-Icodegen/host/include", *CRT)
    assert ram // module.workspace_bytes == copies


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_tvms_own_headers_take_the_place_of_the_archives(tmp_path, net, compiler):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        build(tmp_path / name, net, target="c")
    (tmp_path / "whole/tvm/runtime").mkdir(parents=True)
    (tmp_path / "whole/tvm/runtime/c_runtime_api.h").write_text("typedef char TVMValue;\n")
    ours = "-Ifirst/runtime/include", "-Isecond/runtime/include"
    for extra, size in (([], 8), (["-Iwhole"], 1)):
        source = (
            f"#include <tvm/runtime/c_runtime_api.h>\nint a[1 / (sizeof(TVMValue) == {size})];\n"
        )
        command = [tool(compiler), *STRICT_C, "-pedantic", *ours, *extra, "-fsyntax-only", "-xc"]
        subprocess.run([*command, "-"], input=source.encode(), cwd=tmp_path, check=True)


EXECUTOR = """
#include <string.h>
#include "mlfc_packed.h"
mlfc_packed_function tvmgen_default_get_c_metadata, tvmgen_default_run;
static char arena[40000];
static int requests;
void* TVMBackendAllocWorkspace(int type, int id, uint64_t size, int code, int bits) {
  (void)type, (void)id, (void)code, (void)bits;
  ++requests;
  return size < sizeof arena ? arena + 1 : NULL;
}
int TVMBackendFreeWorkspace(int type, int id, void* memory) {
  (void)type, (void)id;
  return memory != arena + 1;
}
/* TVM's executor counts the descriptor's pools among the arguments, and never sets them. */
static int run(void) {
  static char pool[POOL] __attribute__((aligned(64)));
  int64_t shapes[][2] = {{64, 4}, {64, 2}, {POOL}};
  mlfc_tensor tensors[3] = {{x, 1, 0, 2, 2, 32, 1, shapes[0], NULL, 0},
                            {y, 1, 0, 2, 2, 32, 1, shapes[1], NULL, 0},
                            {pool, 1, 0, 1, 1, 8, 1, shapes[2], NULL, 0}};
  mlfc_value args[3], result;
  int codes[3] = {7, 7, 7}, code;
  for (int i = 0; i < 3; ++i) args[i].handle = &tensors[i];
  tvmgen_default_get_c_metadata(NULL, NULL, 0, &result, &code, NULL);
  const mlfc_descriptor* model = result.handle;
  int count = model->num_inputs + model->num_outputs + model->num_pools;
  if (strcmp(model->outputs[0].name, "output")) return 1;
  if (!GIVES_POOL) memset(&tensors[2], 0xA5, sizeof tensors[2]);
  requests = 0;
  if (tvmgen_default_run(args, codes, GIVES_POOL ? 3 : count, &result, &code, NULL)) return 1;
  return requests != !GIVES_POOL;
}
"""


@pytest.mark.parametrize("target", ["c", "llvm"])
@pytest.mark.parametrize("gives_pool", [0, 1])
def test_a_packed_run_allocates_the_pool_that_it_is_not_given(tmp_path, net, target, gives_pool):
    options = {"interface": "packed", "workspace": "caller", "output_names": "tvm"}
    module = build(tmp_path, net, target=target, **options)
    macros = f"-DPOOL={module.workspace_bytes}", f"-DGIVES_POOL={gives_pool}"
    check(tmp_path, net, module, EXECUTOR, *macros, "-Iruntime/include", "runtime/src/mlfc_error.c")


@pytest.mark.parametrize("workspace", ["caller", "allocated"])
def test_only_firmware_that_always_allocates_needs_an_allocator(tmp_path, net, workspace):
    build(tmp_path, net, target="c", interface="packed", workspace=workspace)
    flags = "-mcpu=cortex-m4", "-nostartfiles", "-Wl,--entry=tvmgen_default_run"
    command = [tool("arm-none-eabi-gcc"), *STRICT_C, *flags, *tmp_path.glob("codegen/host/src/*.c")]
    done = subprocess.run([*command, "-lm"], cwd=tmp_path, capture_output=True, text=True)
    assert bool(done.returncode) == (workspace == "allocated"), done.stderr
    assert ("TVMBackendAllocWorkspace" in done.stderr) == (workspace == "allocated")


@pytest.mark.parametrize("target", ["c", "llvm"])
def test_a_graph_with_linked_weights(tmp_path, target):
    net = Net()
    x = net.input(normal(3, 8))
    for _ in range(3):  # The layers share a kernel, but not their weights.
        x = net.Tanh(net.Add(net.MatMul(x, normal(8, 8)), normal(8)))
    program = driver(tmp_path, net.model(), "graph", target=target, link_params=True)
    assert read_params((tmp_path / "parameters/default.params").read_bytes()) == {}
    graph = json.loads((tmp_path / "executor-config/graph/default.graph").read_text())
    assert graph["arg_nodes"] == [0] and program.module.constants_bytes >= 3 * 72 * 4
    expected = reference(net.model(), net.feeds)
    assert_same(program.run(net.feeds), expected)
    assert_same(mlfc.load(tmp_path / "model.tar").run(net.feeds), expected)


def two_outputs():
    net = Net()
    x = net.input(normal(5), "output1")
    return net, net.model(net.Neg(net.Softmax(x)), net.Abs(x))


@pytest.mark.parametrize("target", ["c -mcpu=cortex-m4", "opencl"])
def test_tvms_output_names_are_for_c_alone(tmp_path, target):
    _, model = two_outputs()
    library = mlfc.build(model, target=target, output_names="tvm")
    unpack(tmp_path, library)
    assert [x.name for x in library.module.outputs] == [x.name for x in model.graph.output]
    assert '["output0", "output1"]' in (tmp_path / "src/default.relay").read_text()
    (tmp_path / "main.c").write_text(
        '#include "tvmgen_default.h"\n'
        "char a[TVMGEN_DEFAULT_OUTPUT0_SIZE], b[TVMGEN_DEFAULT_OUTPUT1_SIZE];\n"
        "struct tvmgen_default_inputs inputs = {.output1_1 = a};\n"
        "struct tvmgen_default_outputs outputs = {.output0 = a, .output1 = b};\n"
    )
    includes = "-Icodegen/host/include", "-Iruntime/include"
    sources = "main.c", "codegen/host/src/default_lib0.c"
    command = [tool("gcc"), *STRICT_C, *includes, "-fsyntax-only", *sources]
    subprocess.run(command, cwd=tmp_path, check=True)


def test_an_allocated_workspace_counts_against_max_ram(net):
    module = mlfc.build(net.model(), target="c", max_ram=10**6).module
    exact = module.workspace_bytes + module.io_bytes
    with pytest.raises(mlfc.OptionError, match="raise max_ram"):
        mlfc.build(net.model(), target="c", max_ram=exact, workspace="allocated")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_names": "onnx"}, "'model' or 'tvm'"),
        ({"workspace": "allocated", "io_in_workspace": True}, "lasts for one run"),
        ({"workspace": "allocated", "executor": "graph"}, "use the AOT executor"),
        ({"target": "opencl", "executor": "graph", "link_params": True}, "parameter file"),
    ],
)
def test_options_that_do_not_combine(options, message):
    with pytest.raises(mlfc.OptionError, match=message):
        mlfc.build(b"", **options)
