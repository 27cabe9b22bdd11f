"""The checked-in outcome of each node case, and the page that is generated from them."""

from collections import Counter, defaultdict
from pathlib import Path

import onnx

import mlfc.frontend  # noqa: F401  (registers the definitions)
from mlfc.frontend.onnx.labels import REWRITTEN
from mlfc.frontend.onnx.registry import definition_of
from mlfc.frontend.onnx.schemas import has_function_body
from tests.node_suite.cases import CRASH, FAULTY, PASS, REFUSED, WRONG, case_names, load_case
from tests.node_suite.faulty import FAULTS

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "operators.md"
ON_PAGE = ("llvm", "c")
TARGETS = (*ON_PAGE, "opencl", "vulkan")
SPECIALISED = "specialised"


def verdict(name, outcome):
    """The word that is recorded for an outcome."""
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
        FAULTY: "Give the right value, where the expected one is at fault",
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
        is_native = definition_of(domain, op) or (domain, op) in REWRITTEN
        how = "native" if is_native else "function body" if has_body else "no"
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
            counts=_table(_counts()),
            faulty=_table((f"`{pattern}`", x.why) for pattern, x in FAULTS.items()),
            operators=_table(_operators()),
        )
    )
