"""Imports run one way."""

import ast
import graphlib
from pathlib import Path

import mlfc

ROOT = Path(mlfc.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def package_of(module):
    return ".".join(module.split(".")[: 2 if module.startswith("mlfc.") else 1])


IMPORTS = {module: set(imports_of(path)) for module, path in MODULES.items()}
PACKAGES = {package_of(module): set() for module in MODULES}
for module, imported in IMPORTS.items():
    PACKAGES[package_of(module)] |= set(map(package_of, imported)) - {package_of(module)}


def test_tir_imports_no_sibling():
    assert not PACKAGES["mlfc.tir"] & PACKAGES.keys()


def test_only_the_frontend_imports_onnx():
    assert [name for name, imported in PACKAGES.items() if "onnx" in imported] == ["mlfc.frontend"]


def test_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()
    graphlib.TopologicalSorter(PACKAGES).prepare()
