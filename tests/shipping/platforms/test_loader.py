"""The JavaScript loader runs models in Node and in a browser, and refuses what does not fit."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from apps.benchmarks.browser import run_in_browser
from apps.web.serve import write_site
from tests.external import tool
from tests.models import Net, assert_same, normal, reference
from tests.shipping.platforms.machines import HERE, RELAXED, WASM, export, heavy
from tests.stateful import CASES

pytestmark = pytest.mark.slow

THREADS = "llvm -mtriple=wasm32-wasi-threads"
ARRAYS = {"float32": "Float32Array", "float64": "Float64Array", "int64": "BigInt64Array"}
TYPES = {array: dtype for dtype, array in ARRAYS.items()}


def in_node(folder, script):
    (folder / "main.mjs").write_text(script)
    main = 'import("./main.mjs").then((x) => x.default()).then(JSON.stringify).then(console.log)'
    command = [tool("node"), "-e", main]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True, timeout=120)
    return json.loads(done.stdout)


def in_browser(folder, script, **options):
    heavy("chromium")
    return run_in_browser(folder, script, seconds=120, **options)


def replay(engine, folder, calls, loading="", **options):
    """A call is the name of a method, or feeds. An array in a list goes without its shape."""

    def sent(x):
        if isinstance(x, list):
            return sent(x[0]) | {"shape": None}
        return {"type": ARRAYS[x.dtype.name], "bytes": list(x.tobytes()), "shape": x.shape}

    def received(x):
        return np.frombuffer(bytes(x["bytes"]), TYPES[x["type"]]).reshape(x["shape"])

    def each(change, values):
        return [{k: change(v) for k, v in x.items()} if isinstance(x, dict) else x for x in values]

    shutil.copy(HERE / "replay.mjs", folder)
    script = f"""import {{ load }} from "./model.mjs";
        import {{ replay }} from "./replay.mjs";
        const calls = {json.dumps(each(sent, calls))};
        export default async () => replay(await load({loading}), calls);"""
    return each(received, engine(folder, script, **options))


@pytest.mark.parametrize("engine", [in_node, in_browser])
def test_open_sizes_and_inputs_that_do_not_fit(tmp_path, engine):
    net = Net()
    x, y = (net.input(normal(3, 8), name, ["n", 8]) for name in "xy")
    rows = net.Tanh(net.MatMul(net.Mul(x, y), normal(8, 5)))
    model = net.model(rows, net.NonZero(net.Relu(rows)))
    export(tmp_path, model, WASM, dims={"n": range(1, 10)})
    good = [{"x": normal(n, 8), "y": normal(n, 8, seed=1)} for n in (9, 1, 4)]
    bad = {
        'the inputs are ["x"]; give ["x","y"]': {"x": normal(3, 8)},
        "is float32; give a Float32Array": net.feeds | {"x": np.ones((3, 8))},
        'has the shape [3,7]; give ["n",8]': net.feeds | {"x": normal(3, 7)},
        "takes 1 to 9": net.feeds | {"x": normal(10, 8)},
        "which was 3 before it": net.feeds | {"y": normal(2, 8)},
        "needs a shape": net.feeds | {"y": [normal(3, 8)]},
    }
    answers = replay(engine, tmp_path, [*bad.values(), *good])
    for words, answer in zip(bad, answers, strict=False):
        assert answer.startswith("InputError: ")
        assert words in answer
    for feeds, answer in zip(good, answers[len(bad) :], strict=True):
        assert_same(answer, reference(model, feeds))


@pytest.mark.parametrize("name", ["checked", "language_model"])
def test_state(tmp_path, name):
    case = CASES[name]()
    export(tmp_path, case.model, WASM, state=case.state, dims=case.dims)
    calls = [*case.frames, "reset", *case.frames]
    expected = [*case.expected(), None, *case.expected()]
    if case.refused:
        calls.insert(1, case.refused)
    answers = replay(in_node, tmp_path, calls, '"model.wasm"')
    if case.refused:
        assert "Gather" in answers.pop(1)
    for answer, wanted in zip(answers, expected, strict=True):
        assert_same(answer or {}, wanted or {})


def test_files_that_are_no_model(tmp_path):
    net = Net()
    net.Relu(net.input(normal(6), "x"))
    export(tmp_path, net.model(), WASM)
    (short,) = replay(in_node, tmp_path, [{"x": [normal(5)]}])
    assert "has 5 elements" in short
    script = """import { load } from "./model.mjs";
        const empty = Uint8Array.of(0, 97, 115, 109, 1, 0, 0, 0);
        const files = [empty, empty.slice(1)];
        export default () => Promise.all(files.map((x) => load(x).catch(String)));"""
    foreign, damaged = in_node(tmp_path, script)
    assert "mlfc did not write this" in foreign
    assert "damaged" in damaged


@pytest.mark.parametrize(
    ("engine", "options", "threads"),
    [(in_node, {}, 3), (in_browser, {}, 3), (in_browser, {"isolated": False}, 1)],
)
def test_threads(tmp_path, engine, options, threads):
    heavy()
    net = Net()
    image = net.Conv(net.input(normal(1, 16, 24, 24)), normal(32, 16, 3, 3), pads=[1] * 4)
    net.GlobalAveragePool(net.Softmax(image, axis=1))
    export(tmp_path, net.model(), THREADS, threads=3)
    feeds = [{"x0": normal(1, 16, 24, 24, seed=n)} for n in range(4)]
    calls = ["threads", *feeds, "sleep", *feeds, "close", *feeds, "threads"]
    answers = replay(engine, tmp_path, calls, "undefined, { threads: 3 }", **options)
    assert (answers[0], answers[-1]) == (threads, 1)
    for call, answer in zip(calls, answers, strict=True):
        if isinstance(call, dict):
            assert_same(answer, reference(net.model(), call))


def test_relaxed_simd_in_a_browser(tmp_path):
    heavy("chromium")
    net = Net()
    net.Sigmoid(net.MatMul(net.input(normal(7, 40)), normal(40, 24)))
    export(tmp_path, net.model(), RELAXED)
    assert_same(*replay(in_browser, tmp_path, [net.feeds]), reference(net.model(), net.feeds))


def test_the_example_page_reads_a_drawn_digit(tmp_path):
    heavy("chromium")
    write_site(tmp_path)
    script = """export default async () => {
      const frame = Object.assign(document.createElement("iframe"), { src: "index.html" });
      document.body.append(frame);
      const find = (tag) => frame.contentDocument.querySelector(tag);
      while ((find("output")?.value ?? "Loading") === "Loading") await new Promise(setTimeout);
      const box = find("canvas").getBoundingClientRect();
      [[60, 20], [200, 20], [150, 130], [100, 240]].forEach(([x, y], n) => {
        const place = { buttons: 1, clientX: box.x + x, clientY: box.y + y };
        find("canvas").dispatchEvent(new PointerEvent(n ? "pointermove" : "pointerdown", place));
      });
      return find("output").value;
    };"""
    assert in_browser(tmp_path, script).startswith("7 (")
