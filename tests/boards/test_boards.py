"""Models on every board: their results, their figures, and how failures show."""

import re
import subprocess
from dataclasses import replace
from functools import cache
from itertools import cycle

import numpy as np
import pytest

import mlfc
from mlfc.boards import BoardError, run_on_board, stream_on_board, write_project
from mlfc.boards.board import BOARDS, COMPILERS, find_board
from mlfc.target import parse_target
from mlfc.tuning.measuring.runner import board_for
from tests.external import tool
from tests.frontend.onnx.open_sizes import parsed
from tests.models import Net, assert_same, normal, reference

M0, M4, M55, RV32 = map(find_board, ("cortex-m0plus", "cortex-m4", "cortex-m55", "rv32"))
every_board = pytest.mark.parametrize("board", BOARDS, ids=lambda board: board.name)
every_startup = pytest.mark.parametrize("board", [M0, M55, RV32], ids=lambda board: board.name)
STYLES = {"static": {}, "caller": {"workspace": "caller"}, "pooled": {"io_in_workspace": True}}


def styled(boards):
    return [pytest.param(x, y, id=f"{x.name}-{y}") for x, y in zip(boards, cycle(STYLES))]


def run(module, board, inputs, **options):
    for name in "make", f"{board.toolchain.prefix}gcc", board.toolchain.emulator:
        tool(name)
    return run_on_board(module, board.name, inputs, **options)


def two_layers():
    """Two inputs and two outputs, one kernel that is called twice, and a function of libm."""
    net = Net()
    x, y = net.input(normal(3, 5), "a/b:0"), net.input(np.int8([1, -2, 3]), "int")
    hidden = net.Relu(net.MatMul(net.Relu(net.MatMul(x, normal(5, 5))), normal(5, 5, seed=1)))
    return net.model(net.Sin(net.MatMul(hidden, normal(5, 2))), net.Neg(y)), net.feeds


@cache
def built(style="static", target="c"):
    return mlfc.build(two_layers()[0], target=target, **STYLES[style]).module


FEEDS = two_layers()[1]


def by_hand(body, before=""):
    """A module whose run function is replaced, so that what it does is known exactly."""
    module = built()
    files = {name: data for name, data in module.files.items() if not name.endswith(".c")}
    files["codegen/host/src/run.c"] = (
        f"{before} int tvmgen_default_run(void* inputs, void* outputs) {{ {body}; return 0; }}"
    ).encode()
    return replace(module, files=files, workspace_bytes=0)


def spinning(board, turns):
    """Two instructions a turn, and at most a few more."""
    arm = ".syntax unified; subs %0, #1; bne 1b"
    step = "addi %0, %0, -1; bnez %0, 1b" if board.toolchain is RV32.toolchain else arm
    return by_hand(
        f'unsigned n = turns; __asm__ volatile("1: {step}" : "+r"(n) :: "cc")',
        f"volatile unsigned turns = {turns}u;",
    )


@pytest.mark.parametrize(("board", "style"), styled(BOARDS))
def test_results_agree_with_onnxruntime(board, style):
    module = built(style, board.target)
    result = run(module, board, FEEDS)
    assert_same(result.outputs, reference(*two_layers()))
    ports = 0 if style == "pooled" else (60 + 3) + (24 + 3)
    assert result.ram.workspace == module.workspace_bytes + ports
    assert result.calls == ()


@every_board
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_an_int8_model_gives_the_bits_of_the_host(board, shared):
    path = shared / "tiny/kws_int8.onnx"
    module = mlfc.build(path, target=board.target, io_in_workspace=True).module
    inputs = {module.inputs[0].name: np.load(path.with_suffix(".npz"))["input"][3:4]}
    assert_same(run(module, board, inputs).outputs, mlfc.load(mlfc.build(path)).run(inputs))


@pytest.mark.parametrize(("board", "style"), styled(BOARDS))
def test_a_stream_carries_the_state_over(board, style):
    model = parsed("(int32[3] x, int32[3] h) => (y, h2) { h2 = Add(x, h)  y = Neg(h2) }")
    module = mlfc.build(model, target=board.target, state={"h": "h2"}, **STYLES[style]).module
    frames = np.arange(12, dtype=np.int32).reshape(4, 3)
    alone = run(module, board, {"x": frames[0]}, profile=True)
    runs = stream_on_board(module, board.name, ({"x": x} for x in frames), profile=True)
    np.testing.assert_equal([x.outputs["y"] for x in runs], -frames.cumsum(0))
    assert {(x.instructions, x.calls, x.ram) for x in runs} == {
        (alone.instructions, alone.calls, alone.ram)
    }


def test_a_stream_needs_no_inputs():
    model = parsed("(int32[1] h) => (y, h2) <int32[1] one = {1}> { h2 = Add(h, one)  y = Neg(h2) }")
    module = mlfc.build(model, target="c", state={"h": "h2"}).module
    assert run(module, M4, {}).outputs["y"] == -1
    assert [x.outputs["y"] for x in stream_on_board(module, M4.name, [{}] * 3)] == [-1, -2, -3]


@every_board
@pytest.mark.parametrize("compiler", COMPILERS)
def test_floats_round_as_on_the_host(board, compiler):
    tool(compiler)
    net = Net()
    net.Add(net.Mul(net.input(normal(256)), normal(256, seed=1)), normal(256, seed=2))
    module = mlfc.build(net.model(), target=board.target).module
    outputs = run(module, board, net.feeds, compiler=compiler).outputs
    assert_same(outputs, reference(net.model(), net.feeds), 0)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_chosen_compiler_builds_the_model(compiler):
    tool(compiler)
    body = "**(char**)outputs = CLANG"
    module = by_hand(body, "enum { CLANG =\n#ifdef __clang__\n1 +\n#endif\n0 };")
    first, _ = run(module, M4, FEEDS, compiler=compiler, profile=False).outputs.values()
    assert first.tobytes()[0] == (compiler == "clang")


def test_armv6m_faults_on_an_unaligned_word():
    module = by_hand("*place = 1", "int words[2]; int* volatile place = (int*)((char*)words + 1);")
    assert run(module, M4, FEEDS).instructions
    with pytest.raises(BoardError, match="fault at the instruction 0x"):
        run(module, M0, FEEDS)


def test_the_vector_unit_is_on():
    body = '__asm__ volatile("vsetvli %0, x0, e8, m1, ta, ma" : "=r"(**(int**)outputs))'
    first, _ = run(by_hand(body), find_board("rv32v"), FEEDS).outputs.values()
    assert first.tobytes()[0] == 16


@pytest.mark.parametrize(
    ("target", "board"),
    [
        *((x.target, x.name) for x in BOARDS),
        ("c -mcpu=cortex-m23", "cortex-m0plus"),
        ("c -mcpu=cortex-m3", "cortex-m4"),
        ("c -mcpu=cortex-m85", "cortex-m55"),
        ("c -march=rv32gcv", "rv32v"),
        ("c", None),
    ],
)
def test_the_tuner_takes_the_nearest_board(target, board):
    assert board_for(parse_target(target)) == board


@every_board
def test_instructions_are_counted_exactly(board):
    counts = {n: run(spinning(board, n), board, FEEDS).instructions for n in (1, 2, 100_003)}
    (rest,) = {count - 2 * turns for turns, count in counts.items()}
    # Passing two arguments, the call, loading the count, and returning and keeping a status.
    assert 5 <= rest <= 12


@pytest.mark.slow
def test_a_count_survives_the_wrapping_of_the_clock():
    short, long = (run(spinning(M4, n), M4, FEEDS).instructions for n in (1, 700_000_001))
    assert long - short == 1_400_000_000


@every_startup
def test_a_profile_accounts_for_the_whole_run(board):
    module = built("pooled", board.target)
    plain, profiled = (run(module, board, FEEDS, profile=flag) for flag in (False, True))
    calls = profiled.calls
    assert sum(call.instructions for call in calls) == profiled.instructions
    # The hook may change how the compiler allocates registers between the calls.
    assert abs(profiled.instructions - plain.instructions) <= 2 * len(calls)
    assert len(calls) == len(module.kernels) + 1
    assert {(x.kernel, x.nodes) for x in calls} == {(x.name, x.nodes) for x in module.kernels}


@every_startup
def test_memory_is_measured(board):
    module = by_hand(
        "volatile char frame[1000]; frame[0] = table[state[0]]; state[1] = frame[0]",
        "const char table[5000] = {1}; char state[300];",
    )
    result = run(module, board, FEEDS)
    assert 1000 <= result.ram.stack <= 1032
    assert result.ram.static == 300
    assert 5000 < result.flash < 5100


def test_a_static_workspace_is_counted_once():
    static, caller = (run(built(style), M4, FEEDS).ram for style in ("static", "caller"))
    assert static.workspace == caller.workspace
    assert 0 <= static.static - caller.static < built().alignment


def test_flash_includes_library_code():
    body, before = "x = {}(x)", "#include <math.h>\nvolatile float x;"
    inline, library = (run(by_hand(body.format(f), before), M4, FEEDS) for f in ("fabsf", "sinf"))
    assert inline.flash < 100 and library.flash > 1000


@every_startup
def test_a_fault_is_an_error(board):
    with pytest.raises(BoardError, match="fault at the instruction 0x"):
        run(by_hand("__builtin_trap()"), board, FEEDS)


@every_startup
def test_a_stack_overflow_is_an_error(board):
    body = "volatile char frame[70000]; for (int i = 70000; i--;) frame[i] = 0; (void)frame[0]"
    with pytest.raises(BoardError, match="firmware failed"):
        run(by_hand(body), board, FEEDS, timeout=30)


def test_a_hang_is_an_error():
    with pytest.raises(BoardError, match="still running"):
        run(by_hand("for (;;) {}"), M4, FEEDS, timeout=0.5)


def test_a_failed_check_is_explained():
    net = Net()
    net.Gather(normal(4), net.input(np.int64([9])))
    module = mlfc.build(net.model(), target="c").module
    with pytest.raises(mlfc.InputError, match=re.escape(module.faults[1])):
        run(module, M4, net.feeds)


def test_code_that_overflows_flash_is_refused():
    module = by_hand("return table[(int)inputs]", "const char table[3 << 20] = {1};")
    with pytest.raises(BoardError, match="more flash than the board cortex-m55 has"):
        run(module, M55, FEEDS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "llvm -mcpu=haswell"}, "--target 'c -mcpu=cortex-m4'"),
        ({"executor": "graph"}, "--executor aot"),
        ({"workspace_bytes": 5 << 20}, "bytes of RAM"),
        ({"constants_bytes": 5 << 20}, "bytes of flash"),
    ],
)
def test_what_cannot_run_is_refused(change, message, tmp_path):
    with pytest.raises(BoardError, match=message):
        write_project(replace(built(), **change), "cortex-m4", tmp_path / "project")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "inputs",
    [{}, FEEDS | {"z": 1}, FEEDS | {"int": np.int16([1, 2, 3])}, FEEDS | {"int": np.int8([1])}],
)
def test_wrong_inputs_are_refused(inputs):
    with pytest.raises(mlfc.InputError, match="'int'"):
        run_on_board(built(), "rv32", inputs)


def test_boards_answer_to_the_names_of_qemu():
    assert [find_board(name) for name in ("mps2-an386", "mps3-an547", "virt")] == [M4, M55, RV32]
    with pytest.raises(mlfc.OptionError, match="choose one of cortex-m0plus"):
        find_board("arduino")


def test_a_missing_toolchain_gets_the_install_line(monkeypatch, tmp_path):
    module = built()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BoardError, match=r"apt-get install .*gcc-riscv64-unknown-elf"):
        run_on_board(module, "rv32", FEEDS)


@every_startup
def test_a_project_builds_cleanly_and_runs_as_written(board, tmp_path):
    tool(f"{board.toolchain.prefix}gcc"), tool(board.toolchain.emulator)
    folder = tmp_path / "with a space"
    write_project(built("caller", board.target), board.name, folder)
    command = [tool("make"), "run", "CFLAGS=-O2 -Wall -Wextra -Werror"]
    done = subprocess.run(command, cwd=folder, input="", capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr.partition("qemu")[0], done.stderr
    assert "the inputs are zeros" in done.stdout
    assert (folder / "outputs.bin").read_bytes() == bytes(24 + 3)
    (folder / "inputs.bin").write_bytes(bytes(100))
    done = subprocess.run(command, cwd=folder, input="", capture_output=True, text=True)
    assert done.returncode and "a frame: 63 bytes" in done.stdout


def test_the_model_is_a_cmake_library(tmp_path):
    write_project(built(), "cortex-m4", tmp_path / "project")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.15)\nproject(app C)\nadd_subdirectory(project/model)\n"
        "add_executable(app app.c)\ntarget_link_libraries(app PRIVATE tvmgen_default)\n"
    )
    (tmp_path / "app.c").write_text(
        '#include "tvmgen_default.h"\n'
        "int main(void) { float x[15] = {0}, y[6]; int8_t a[3] = {0, -42, 0}, b[3];\n"
        "  struct tvmgen_default_inputs in = {x, a}; struct tvmgen_default_outputs out = {y, b};\n"
        "  return tvmgen_default_run(&in, &out) ? 1 : b[1]; }\n"
    )
    for arguments in ["-S", ".", "-B", "build"], ["--build", "build"]:
        subprocess.run([tool("cmake"), *arguments], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "build/app"]).returncode == 42


def test_a_project_never_touches_what_exists(tmp_path):
    (tmp_path / "main.c").write_text("mine")
    for path in tmp_path, tmp_path / "main.c", tmp_path / "missing/project":
        with pytest.raises(mlfc.OptionError, match=r"name a .*folder"):
            write_project(built(), "rv32", path)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("main.c", "mine")]


def test_a_failed_write_leaves_nothing(tmp_path):
    module = built()
    module = replace(module, files={**module.files, f"codegen/host/src/{'x' * 300}.c": b""})
    for path in tmp_path, tmp_path / "new":
        with pytest.raises(mlfc.OptionError, match="cannot write"):
            write_project(module, "rv32", path)
        assert not list(tmp_path.iterdir())
