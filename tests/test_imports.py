"""Imports run one way, as docs/architecture.md says, and what is imported is described."""

import ast
import graphlib
import importlib
import re
from collections import Counter
from pathlib import Path

import pytest

import mlfc

ROOT = Path(mlfc.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in FILES.items()}

_BELOW_TUNING = "target processes tir relay_ir mlf codegen runtime boards"
_BELOW_REPORTS = f"{_BELOW_TUNING} tensor frontend tuning shipping library"
MAY_IMPORT = {
    "support": "",
    "target": "",
    "mlf": "",
    "tir": "",
    "processes": "target",
    "relay_ir": "tir target",
    "tensor": "relay_ir tir",
    "frontend": "relay_ir tir tensor target",
    "codegen": "relay_ir tir mlf target processes",
    "shipping": "mlf target",
    "library": "mlf shipping",
    "runtime": "mlf target library",
    "boards": "mlf runtime target",
    "tuning": _BELOW_TUNING,
    "profiling": _BELOW_REPORTS,
    "reports": f"{_BELOW_REPORTS} profiling",
    "session": "build frontend library runtime target",
    "cli": f"{_BELOW_REPORTS} profiling reports build tune quantize",
}
"""Any but `tir` may also import `errors` and `support`."""
SUBFOLDERS = {
    "tir": "analysis instructions routines scheduling lowering passes",
    "relay_ir": "tensors passes quantization fusion",
    "frontend": "common onnx tflite",
    "codegen": "memory executors c llvm gpu",
    "tuning": "sketches tasks measuring search",
}
"""Each may import its parent's own files, and those before it."""
PUBLIC = {
    "mlfc": "ArchiveError Error InputError Library Model ModelError OptionError UnsupportedError "
    "InferenceSession build export load quantize register_op tune",
    "mlfc.backend": "prepare run_model supports_device",
    "mlfc.mlf": "read_archive read_params read_summaries",
    "mlfc.target": "parse_target",
    "mlfc.tensor": "Tensor TensorType call_packed cast compute constant equal erf exp floor log "
    "matmul maximum minimum position reduce reshape sqrt tanh transpose where",
    "mlfc.testing": "device_enabled enabled_devices",
    "mlfc.tune": "extract_tasks",
    "mlfc.tuning": "BoardRunner Builder ClusterRunner Database GradientBased GuidedSearch "
    "JSONDatabase Job LocalBuilder LocalRunner Measurement PopenPoolExecutor Record ReplayTrace "
    "RoundRobin Runner ScheduleFunction SearchStrategy TaskScheduler TuneContext Workload",
}
"""What releases have shown, by where it is imported from."""


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "an import is relative"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {module: set(imports_of(tree)) for module, tree in TREES.items()}
EDGES = [(x, y) for x in sorted(IMPORTS) for y in sorted(IMPORTS[x]) if y in FILES]


def place(module):
    """Its folder and its subfolder, or the files that stand for them."""
    return (*module.split("."), "", "")[1:3]


def is_allowed(module, imported):
    (folder, own), (other, theirs) = place(module), place(imported)
    if folder == other:
        order = SUBFOLDERS.get(folder, "").split()
        return not {own, theirs} <= set(order) or order.index(theirs) <= order.index(own)
    if folder not in MAY_IMPORT or (folder, other) == ("cli", ""):
        return other != "cli" or folder == "__main__"
    if folder == "tuning" and own in ("sketches", "tasks"):
        return other in ("errors", "support", "tir", "relay_ir", "target")
    return other in MAY_IMPORT[folder].split() + ["errors", "support"] * (folder != "tir")


def test_each_folder_imports_only_what_it_may():
    assert [edge for edge in EDGES if not is_allowed(*edge)] == []


def test_the_root_holds_only_what_is_public_and_the_folders_of_the_map():
    public = "__main__ backend build errors quantize testing tune"
    assert {place(x)[0] for x in FILES} == {"", *public.split(), *MAY_IMPORT}


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_only_its_frontend_imports_the_packages_of_a_format(kind):
    package = re.compile(rf"{kind}(_micro)?\b")
    users = (x for x, names in IMPORTS.items() if any(map(package.match, names)))
    assert set(map(place, users)) == {("frontend", kind)}


def test_the_tflite_frontend_needs_nothing_of_onnx():
    pairs = {(place(x), place(y)) for x, y in EDGES}
    assert (("frontend", "tflite"), ("frontend", "onnx")) not in pairs


def test_only_the_registry_imports_every_back_end():
    back_ends = {("codegen", x) for x in ("c", "llvm", "gpu")}
    users = [x for x, names in IMPORTS.items() if back_ends <= set(map(place, names))]
    assert users == ["mlfc.codegen.registry"]


def test_no_cycle():
    assert len([*graphlib.TopologicalSorter(IMPORTS).static_order()]) >= len(IMPORTS)


@pytest.mark.parametrize("module", PUBLIC)
def test_public_names_stay_where_they_were(module):
    found = importlib.import_module(module)
    assert [x for x in PUBLIC[module].split() if not callable(getattr(found, x, None))] == []


def names_imported_by(tree):
    """The dotted names that it imports, and those that it reaches as `module.name`."""
    nodes = list(ast.walk(tree))
    statements = (x for x in nodes if isinstance(x, ast.ImportFrom))
    imported = [(y.asname or y.name, f"{x.module}.{y.name}") for x in statements for y in x.names]
    modules = {alias: name for alias, name in imported if name in FILES}
    yield from (name for _, name in imported)
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(alias), name) if alias in modules:
                yield f"{modules[alias]}.{name}"


def test_each_module_and_each_definition_that_another_imports_has_a_docstring():
    imported = {name for tree in TREES.values() for name in names_imported_by(tree)}
    definitions = {
        f"{module}.{node.name}": node
        for module, tree in TREES.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and f"{module}.{node.name}" in imported
    }
    nodes = [*TREES.items(), *definitions.items()]
    assert [name for name, node in nodes if not ast.get_docstring(node)] == []


def test_no_two_public_classes_have_one_name():
    classes = (x for tree in TREES.values() for x in tree.body if isinstance(x, ast.ClassDef))
    counts = Counter(x.name for x in classes if not x.name.startswith("_"))
    assert [name for name, count in counts.items() if count > 1] == []
