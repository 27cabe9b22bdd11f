"""Builds C programs from an unpacked archive alone, and runs them."""

import json
import os
import re
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import mlfc
from mlfc.mlf import Module
from tests.backends import STRICT_C
from tests.external import tool

SANITIZED = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")

FORMS = {
    "static": {},
    "caller": {"workspace": "caller"},
    "io_in_workspace": {"io_in_workspace": True},
    "packed": {"interface": "packed"},
    "packed_caller": {"interface": "packed", "workspace": "caller"},
    "graph": {"executor": "graph"},
}
"""Each way for C to call a model, as arguments of `mlfc.build`."""


def unpack(folder, *libraries):
    mlfc.export(libraries, folder / "model.tar")
    with tarfile.open(folder / "model.tar") as archive:
        archive.extractall(folder, filter="data")


def link(folder, main, *flags, compiler="gcc"):
    """Builds `folder/main` from the C file `main` and all code of the archive unpacked there."""
    patterns = "codegen/host/src/*.c", "codegen/host/lib/*.o", "runtime/src/*.c", "runtime/lib/*.o"
    code = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    includes = "-I.", "-Icodegen/host/include", "-Iruntime/include"
    command = [tool(compiler), *STRICT_C, *includes, *flags, main, *code, "-lm", "-pthread"]
    subprocess.run([*command, "-o", "main"], cwd=folder, check=True)
    return folder / "main"


def raw_inputs(module, feeds):
    return b"".join(np.asarray(feeds[x.name]).tobytes() for x in module.inputs)


def parse_outputs(module, data):
    outputs = {}
    for x in module.outputs:
        outputs[x.name] = np.frombuffer(data[: x.nbytes], x.dtype).reshape(x.shape)
        data = data[x.nbytes :]
    assert not data
    return outputs


@dataclass(frozen=True)
class Driver:
    """The program of codegen/driver.c, linked to a module."""

    module: Module
    path: Path

    def start(self, feeds, *launcher, **environment):
        environment |= {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run(
            [*launcher, self.path],
            input=raw_inputs(self.module, feeds),
            capture_output=True,
            cwd=self.path.parent,
            env=environment,
            check=False,
        )

    def run(self, feeds, *launcher, **environment):
        done = self.start(feeds, *launcher, **environment)
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return parse_outputs(self.module, done.stdout)


def driver(folder, model, form, *flags, compiler="gcc", **options):
    library = mlfc.build(model, **FORMS[form], **options)
    module = library.module
    unpack(folder, library)
    metadata = json.loads((folder / "metadata.json").read_text())
    (main,) = metadata["modules"][module.name]["memory"]["functions"]["main"]
    sizes = [main["inputs"][x.name]["size"] for x in module.inputs]
    sizes += [main["outputs"][x.name]["size"] for x in module.outputs]
    macros = {
        form.removesuffix("_caller").upper(): 1,
        "POOLS": int(form.endswith("caller")),
        "NAME": f'"{module.name}"',
        "PREFIX": f"tvmgen_{module.name}",
        "INPUTS": len(module.inputs),
        "SIZES": ", ".join(map(str, sizes)),
        "WORKSPACE": main["workspace_size_bytes"],
        "ALIGNMENT": module.alignment,
        "HEADER_WORKSPACE": f"TVMGEN_{module.name.upper()}_WORKSPACE_SIZE",
    }
    lines = []
    for header in folder.glob("codegen/host/include/*.h"):
        stated = re.findall(r"(?m)^#define \w+_SIZE (\d+)$", header.read_text())
        assert list(map(int, stated[: len(sizes)])) == sizes
        lines.append(f'#include "{header.name}"\n')
    lines += [f"#define {name} {value}\n" for name, value in macros.items()]
    (folder / "sizes.h").write_text("".join(lines))
    source = Path(__file__).parent / "codegen" / "driver.c"
    return Driver(module, link(folder, source, *flags, compiler=compiler))
