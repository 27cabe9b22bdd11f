"""The commands and the Python of the manual run, in each page's order, on small stand-in models."""

import re
import shlex
import shutil
import subprocess
import textwrap
from dataclasses import fields
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

import mlfc
import mlfc.frontend.tflite.ops
from mlfc.cli import app, main
from mlfc.frontend.onnx import registry
from mlfc.frontend.tflite.registry import supported_operators
from mlfc.mlf import KernelInfo, Module, TensorInfo
from tests.external import tool
from tests.frontend.onnx.open_sizes import parsed
from tests.frontend.tflite.test_products import layer
from tests.models import Net, normal

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```|(?<=\n\n)((?: {4}[^\n]*\n)+)", re.MULTILINE | re.DOTALL)
C_FILE = re.compile(r"/\* (\S+\.c) \*/")
ELSEWHERE = re.compile(
    r"--cluster|--probe|cuda|opencl|rocm|vulkan|mlfc devices|tokenizers|torch|@onnx_op|@pytest"
)
"""What needs a device, the network or another program around it. Only its syntax is checked."""


def image_model():
    net = Net()
    image = net.input(normal(1, 3, 224, 224), "input", ("batch", 3, 224, 224))
    features = net.Conv(image, normal(4, 3, 1, 1), strides=[56, 56])
    net.MatMul(net.Flatten(net.Relu(features)), normal(64, 10))
    return net.model(), net.feeds


def sentence_model():
    net = Net()
    names = ("input_ids", "attention_mask", "token_type_ids")
    sizes = ("batch_size", "sequence_length")
    ids, mask, kinds = (net.input(np.ones((1, 128), np.int64), x, sizes) for x in names)
    net.MatMul(net.Gather(normal(3, 8), net.Add(net.Mul(ids, mask), kinds)), normal(8, 8))
    net.nodes[-1].output[0] = "last_hidden_state"
    return net.model(), net.feeds


def decoder_model():
    net = Net()
    net.Neg(net.input(normal(1, 1), declared=(1, "sequence")))
    net.Relu(net.input(normal(1, 1, 1, 64), declared=(1, 12, "past", 64)))
    return net.model("t0", "t1")


def streaming_model():
    return parsed("""(float[1,4] input, float[1,4] state) => (output, stateN) {
        stateN = Add(input, state)  output = Neg(stateN) }""")


def cache_model():
    model = parsed("""(float[batch_size,sequence_length] x, float[total_sequence_length] mask,
        float[batch_size,past_sequence_length] past) => (y, present) {
        present = Concat <axis = 1> (past, x)  y = Mul(present, mask) }""")
    graph, (join, product) = model.graph, model.graph.node
    graph.input[2].name = join.input[0] = "past_key_values.0"
    graph.output[1].name = join.output[0] = product.input[0] = "present.0"
    return model


def voice_model():
    net = Net()
    lengths = net.input(np.ones((1, 1), np.int64), declared=(1, "phonemes"))
    frames = net.ReduceSum(lengths, np.array([1]), keepdims=0)
    net.Expand(normal(1), net.Concat(np.ones(3, np.int64), frames, axis=0))
    net.nodes[-1].output[0] = "output"
    return net.model()


def detector_model():
    net = Net()
    net.Relu(net.input(normal(1, 3, 32, 32), "x", (1, 3, None, None)))
    return net.model()


def small_model():
    net = Net()
    net.Conv(net.input(normal(1, 3, 8, 8)), normal(4, 3, 3, 3))
    return mlfc.quantize(net.model(), calibration=net.feeds)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the pages take their reader to have."""
    folder = tmp_path_factory.mktemp("files")
    shutil.copytree(ROOT / "apps/digits", folder / "apps/digits")
    model, feeds = image_model()
    onnx.save(model, folder / "model.onnx")
    for name in ("in.npz", "samples.npz"):
        np.savez(folder / name, **feeds)
    mlfc.quantize(model, calibration=feeds).export(folder / "model_int8.onnx")
    np.save(folder / "labels.npy", [3])
    shutil.copy(ROOT / "apps/custom_operator/demo.py", folder / "operators.py")
    for name in ("model.tar", "from-tvm.tar"):
        mlfc.build(model).export(folder / name)
    model, feeds = sentence_model()
    (folder / "minilm/onnx").mkdir(parents=True)
    onnx.save(model, folder / "minilm/onnx/model.onnx")
    np.savez(folder / "sentence.npz", **feeds)
    onnx.save(decoder_model(), folder / "distilgpt2.onnx")
    onnx.save(streaming_model(), folder / "vad.onnx")
    onnx.save(cache_model(), folder / "decoder.onnx")
    onnx.save(voice_model(), folder / "voice.onnx")
    onnx.save(detector_model(), folder / "det.onnx")
    small_model().export(folder / "resnet8_int8.onnx")
    return folder


def add_tflite_files(page, request):
    """Only the pages that use them depend on what these need."""
    text = " ".join(text for _, text in steps(page))
    if "model.tflite" in text:
        Path("model.tflite").write_bytes(layer("FULLY_CONNECTED", "int8", 0).file())
    if "okay_nabu" in text:
        folder = request.getfixturevalue("shared") / "micro"
        shutil.copy(folder / "mww_okay_nabu_v2.tflite", "okay_nabu.tflite")
        shutil.copy(folder / "audio_preprocessor.tflite", "audio_preprocessor_int8.tflite")
        np.int16(1000 * normal(4000)).tofile("speech.raw")


def steps(page):
    """Each block of Python, each whole file of C, and each shell line that mlfc has a part in."""
    for language, fenced, indented in BLOCK.findall(page.read_text()):
        text = fenced or textwrap.dedent(indented)
        if language == "python" or C_FILE.match(text):
            yield language, text
        elif language in ("", "sh"):
            lines = text.replace("\\\n", " ").splitlines()
            yield from (("sh", x) for x in lines if x.startswith(("mlfc ", "make -C ")))


def check_flags(line):
    """The command's own parser takes the line."""
    _, name, *arguments = shlex.split(line, comments=True)
    typer.main.get_command(app).commands[name].make_context(name, arguments)


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if "--board" in arguments:
        for name in ("make", "arm-none-eabi-gcc", "qemu-system-arm"):
            tool(name)
    if program != "mlfc":
        subprocess.run([tool(program), *arguments], check=True)
        return
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 0, line


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if any(steps(x))], ids=lambda page: page.name)
def test_the_examples_run(page, files, tmp_path, monkeypatch, request):
    tool("cc")
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "reader"))
    add_tflite_files(page, request)
    monkeypatch.setattr(registry, "_DEFINITIONS", dict(registry._DEFINITIONS))
    image = np.load("in.npz")["input"]
    names = {"mlfc": mlfc, "array": image, "samples": image, "frames": [normal(1, 4)]}
    for language, text in steps(page):
        text = re.sub(r"seconds([= ])300", r"trials\g<1>1", text)
        if language == "python":
            code = compile(text, page.name, "exec")
            # A block that opens with a call of the vocabulary is part of a definition.
            if not (ELSEWHERE.search(text) or text.startswith("T.")):
                exec(code, names)
        elif language == "c":
            Path(C_FILE.match(text)[1]).write_text(text)
        elif ELSEWHERE.search(text):
            check_flags(text)
        else:
            run_line(text)


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_has_examples_that_parse(name):
    lines = typer.main.get_command(app).commands[name].help.replace("\\\n", " ").splitlines()
    examples = [x.strip() for x in lines if x.strip().startswith("mlfc ")]
    assert examples
    for example in examples:
        check_flags(example)


def test_all_that_is_public_is_in_the_manual():
    """It stays for good, so nothing may become public by accident."""
    commands = typer.main.get_command(app).commands.values()
    flags = [max(x.opts + x.secondary_opts, key=len) for c in commands for x in c.params]
    keys = [x.name for kind in (Module, KernelInfo, TensorInfo) for x in fields(kind)]
    names = {*mlfc.__all__, *mlfc.tensor.__all__, *mlfc.backend.__all__, *keys}
    names |= {x for x in flags if x.startswith("--")} - {"--end-to-end"}
    manual = " ".join(page.read_text() for page in PAGES)
    assert names - {*re.findall(r"--[\w-]+|\w+", manual)} == set()


def test_the_list_of_tflite_operators_is_the_registry():
    section = (ROOT / "docs/tflite.md").read_text().partition("## Operators")[2].partition("## ")[0]
    assert sorted(re.findall(r"`(\w+)`", section)) == sorted(supported_operators())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme, *manual = PAGES
    assert [page.name for page in manual if f"(docs/{page.name})" not in readme.read_text()] == []
