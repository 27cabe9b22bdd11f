"""The checked-in outcome of each node case, and the page that is generated from them."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import onnx

import mlfc.frontend  # noqa: F401  (registers the definitions)
from mlfc.frontend.onnx.ops.control import MAX_ITERATIONS
from mlfc.frontend.onnx.registry import definition_of
from mlfc.frontend.onnx.schemas import has_function_body
from tests.node_suite.cases import CRASH, PASS, REFUSED, WRONG, case_names, load_case

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "operators.md"
ON_PAGE = ("llvm", "c")
TARGETS = (*ON_PAGE, "opencl")
SPECIALISED, FAULTY = "specialised", "faulty"

FAULTY_VALUES = {
    r"test_logsoftmax_small_log_probability_.*_expanded.*": (
        "They expect log1p's accuracy of Exp, ReduceSum and Log, whose sum has rounded to 1."
    ),
    r"test_attention_4d_causal_fp16(_expanded)?": (
        "The reference rounds to float16 after each step of its softmax. mlfc rounds once, and is "
        "nearer to the result in float64."
    ),
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "Its divisor is not the one that onnxruntime uses."
    ),
    r"test_dft_inverse(_opset19)?": (
        "The input is real, so the middle bin's imaginary part is exactly 0. They expect 1.9e-7 "
        "there, within 1e-7."
    ),
}
"""The cases in which a correct result may differ from the expected one, and why."""


def verdict(name, outcome):
    """The word that is recorded for an outcome."""
    if outcome.status == WRONG and any(re.fullmatch(x, name) for x in FAULTY_VALUES):
        return FAULTY
    return SPECIALISED if outcome.status == PASS and outcome.detail else outcome.status


def recorded(target):
    path = HERE / f"{target}.txt"
    lines = path.read_text().splitlines() if path.exists() else []
    return dict(line.split() for line in lines)


def record(target, verdicts):
    merged = recorded(target) | verdicts
    lines = (f"{name} {merged[name]}\n" for name in case_names() if name in merged)
    (HERE / f"{target}.txt").write_text("".join(lines))
    PAGE.write_text(page())


def _counts():
    meanings = {
        PASS: "Pass, with every input given at run time",
        SPECIALISED: "Pass, with inputs that are axes, sizes or modes compiled in",
        REFUSED: "Refused with an `mlfc.Error`",
        FAULTY: "Differ from an expected value that is at fault",
        WRONG: "Wrong",
        CRASH: "Crash",
        None: "Not run",
    }
    counts = [Counter(map(recorded(target).get, case_names())) for target in ON_PAGE]
    rows = [(text, *(count[key] for count in counts)) for key, text in meanings.items()]
    return [row for row in rows if row[0] != meanings[None] or any(row[1:])]


def _operators():
    verdicts, cases = recorded("llvm"), defaultdict(list)
    for name in verdicts.keys() & case_names():
        nodes = load_case(name)[0].graph.node
        if len(nodes) == 1 and "_expanded" not in name:
            cases[nodes[0].domain, nodes[0].op_type].append(verdicts[name] in (PASS, SPECIALISED))
    for domain, op in sorted({(x.domain, x.name) for x in onnx.defs.get_all_schemas()}):
        has_body = has_function_body(onnx.NodeProto(op_type=op, domain=domain))
        how = "native" if definition_of(domain, op) else "function body" if has_body else "no"
        passes = cases[domain, op]
        yield f"{domain}.{op}".lstrip("."), how, f"{sum(passes)} of {len(passes)}" if passes else ""


def _table(rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def page():
    return (
        (HERE / "operators.md.in")
        .read_text()
        .format(
            version=onnx.__version__,
            newest=onnx.defs.onnx_opset_version(),
            total=len(case_names()),
            iterations=MAX_ITERATIONS,
            counts=_table(_counts()),
            faulty=_table((f"`{pattern}`", why) for pattern, why in FAULTY_VALUES.items()),
            operators=_table(_operators()),
        )
    )
