"""`mlfc project --kind`: each ecosystem's example gives what `mlfc.load` does."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import mlfc
from mlfc.boards import BoardError
from mlfc.boards.kinds import KINDS, write_library
from tests.boards.ecosystems import BUILDERS, call
from tests.frontend.onnx.open_sizes import parsed
from tests.models import normal
from tests.sampling import FULL

FORMS = {
    "static": {},
    "caller": {"workspace": "caller"},
    "allocated": {"workspace": "allocated"},
    "io": {"io_in_workspace": True},
    "pools": {"pools": {"fast": 32, "slow": None}},
    "static-pools": {"pools": {"fast": 32, "slow": None}, "workspace": "static"},
}
# Arduino's example is C++, and the other three share one in C.
CASES = [
    (kind, form)
    for i, form in enumerate(FORMS)
    for j, kind in enumerate(KINDS)
    if FULL or j in (0, i % 3 + 1)
]


@cache
def recurrent(form="static", name="default"):
    model = parsed(
        """(float[1,8] INPUT, float[1,8] h) => (OUTPUT, signs, h2) {
        sum = Add(INPUT, h)  product = MatMul(sum, w)  h2 = Sin(product)
        OUTPUT = MatMul(h2, wide)  signs = Less(h2, INPUT) }""",
        w=normal(8, 8),
        wide=normal(8, 20),
    )
    return mlfc.build(model, target="c", name=name, state={"h": "h2"}, **FORMS[form])


@cache
def sensor(dtype, shape):
    """A second model, whose output differs on each run."""
    step = (np.random.default_rng(0).integers(-40, 40, shape)).astype(dtype)
    kind = f"{'int8' if dtype == 'int8' else 'float'}{list(shape)}"
    model = parsed(f"({kind} h) => (y, h2) {{ h2 = Add(h, step)  y = Neg(h2) }}", step=step)
    return mlfc.build(model, target="c", name="9 sensor.", state={"h": "h2"})


def check_example(kind, library, folder):
    """Edits the example as a user would, to feed the model from a second one, and runs it."""
    (port,) = library.module.inputs
    source = sensor(port.dtype.name, port.shape)
    (folder / "libraries").mkdir()
    first, second = folder / "libraries/first", folder / "libraries/second"
    write_library(library.module, kind, first)
    write_library(source.module, kind, second)
    (example,) = [*first.rglob("*.ino"), *first.rglob("main.c")]
    feed = r"""struct tvmgen_9_sensor__inputs none = {0};
      struct tvmgen_9_sensor__outputs data = {\1};
      tvmgen_9_sensor__run(&none, &data);"""
    text = re.sub(r"memset\((inputs\.\w+),.*", feed, example.read_text())
    example.write_text(f"#include <tvmgen_9_sensor_.h>\n{text}")

    program = BUILDERS[kind](folder, first, second)
    *lines, last = call(str(program)).splitlines()
    model, feeder = mlfc.load(library), mlfc.load(source)
    runs = [model.run({port.name: feeder.run({})["y"]}) for _ in range(3)]
    assert last == "done"
    for line, wanted in zip(lines, (x for run in runs for x in run.values()), strict=True):
        assert line.endswith(" ...") == (wanted.size > 16)
        printed = np.float64(line.partition(":")[2].removesuffix("...").split())
        np.testing.assert_allclose(printed, wanted.ravel()[:16], rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), CASES)
@pytest.mark.sampled(4)
def test_two_models_with_state_share_a_firmware(kind, form, tmp_path):
    check_example(kind, recurrent(form, "n" * 64), tmp_path)


@cache
def wake_word(shared):
    return mlfc.build(shared / "micro/mww_okay_nabu_v2.tflite", target="c", name="wake")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(2)
def test_a_wake_word(kind, shared, tmp_path):
    check_example(kind, wake_word(shared), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [("zephyr", "prj.conf"), ("esp-idf", "sdkconfig.defaults")]
)
def test_kconfig_places_the_weights_and_the_kernels_stay_optimised(kind, settings, tmp_path):
    write_library(recurrent().module, kind, library := tmp_path / "model")
    (option,) = re.findall(r"config (\w+_CONSTANTS_SECTION)", (library / "Kconfig").read_text())
    with next(library.rglob(settings)).open("a") as file:
        print(f'CONFIG_{option}=".weights"', file=file)
    assert b"\0.weights\0" in BUILDERS[kind](tmp_path, library).read_bytes()
    (flags,) = (x for x in tmp_path.rglob("flags.make") if ".weights" in x.read_text())
    assert re.findall(r"-O\w", flags.read_text())[-1] == "-O2"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("zephyr", "prj.conf"), ("esp-idf", "sdkconfig.defaults"), ("cmsis-pack", "regions.h")],
)
def test_an_example_has_more_stack_than_the_model_may_take(kind, settings, tmp_path):
    write_library(replace(recurrent().module, stack_bytes=9001), kind, tmp_path)
    size = int(re.search(r"STACK_SIZE.(\d+)", next(tmp_path.rglob(settings)).read_text())[1])
    assert size >= 9001 + 4096 and size % 16 == 0


def test_a_core_with_a_short_int_is_refused(tmp_path):
    write_library(recurrent().module, "arduino", tmp_path)
    (check,) = tmp_path.glob("src/*_check.c")
    with pytest.raises(AssertionError, match="needs a 32-bit core"):
        call("clang", "--target=avr", "-ffreestanding", "-fsyntax-only", check)


def test_awkward_names_become_distinct_ones_that_every_ecosystem_takes(tmp_path):
    module, names = recurrent().module, set()
    wishes = ["a_b", "a__b", "a_b_", "_", "__", "7", "a" * 17 + "_b" * 9, "n" * 63, "n" * 64]
    for i, wish in enumerate(wishes):
        files = {
            path.replace("default", wish): bytes(data).replace(b"default", wish.encode())
            for path, data in module.files.items()
        }
        write_library(replace(module, name=wish, files=files), "arduino", tmp_path / str(i))
        names.add((tmp_path / f"{i}/library.properties").read_text().split()[0])
    assert len(names) == len(wishes) and "name=tvmgen_a_b" in names
    assert all(re.fullmatch("name=(?=.{3,32}$)[a-z0-9]+(_[a-z0-9]+)*", x) for x in names)


def test_a_module_without_c_source_is_refused(tmp_path):
    with pytest.raises(BoardError, match="compile it again with --target 'c'"):
        write_library(replace(recurrent().module, target="llvm"), "zephyr", tmp_path / "model")
    assert list(tmp_path.iterdir()) == []
