"""The header of the C interface, as compilers and consumers see it."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from mlfc.mlf import Quantization, read_archive, render_header, write_archive
from tests.external import tool
from tests.mlf.modules import module, tensor

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-fsyntax-only", "-"]
INCLUDES = "".join(f"#include <{h}.h>\n" for h in ("errno", "limits", "math", "stdio", "stdlib"))
HOSTILE = [
    *("int", "class", "1st", "", "*/", '"', "a.b", "a_b", "A_B", "输入", "new\nline\\", "??/"),
    *("workspace", "global_workspace_workspace_pool", "TVMGEN_DEFAULT_H_", "void* x;"),
    *("errno", "NAN", "INT8_MAX", "M_PI", "linux", "__LINE__", "_Bool", "int32_t", "stdin"),
]


def compiles(source, compiler="gcc", language=("-xc", "-std=c99")):
    subprocess.run([tool(compiler), *language, *STRICT], input=source.encode("ascii"), check=True)


def test_macros_and_members():
    header = render_header(module())
    macros = dict(re.findall(r"#define TVMGEN_DEFAULT_(\w+) (.*)", header))
    assert {name: value for name, value in macros.items() if name.startswith(("Z", "W"))} == {
        "Z_0_SIZE": "12",
        "Z_0_RANK": "2",
        "Z_0_SHAPE": "{1, 3}",
        "Z_0_DTYPE": '"float32"',
        "Z_0_ALIGNMENT": "4",
        "WORKSPACE_SIZE": "192",
        "WORKSPACE_ALIGNMENT": "64",
    }
    assert re.findall(r"void\* (\w+);", header) == ["z_0", "a", "logits"]
    assert re.findall("#include (.*)", header) == ["<stdint.h>"]
    assert "Returns 2: an index is out of range" in header


@pytest.mark.parametrize(
    ("fields", "options", "body"),
    [
        ({}, {}, "(void)pool; return tvmgen_m_run(&in, &out);"),
        (
            {},
            {"caller_owns_pool": True},
            "struct tvmgen_m_workspace_pools p = {pool}; return tvmgen_m_run(&in, &out, &p);",
        ),
        (
            {"io_in_workspace": True},
            {},
            "struct tvmgen_m_workspace_pools p = {pool};"
            "in = tvmgen_m_map_inputs(&p); out = tvmgen_m_map_outputs(&p);"
            "return in.a == out.logits ? TVMGEN_M_GLOBAL_WORKSPACE_WORKSPACE_POOL_SIZE"
            "                          : tvmgen_m_run(&p);",
        ),
    ],
)
def test_each_variant_is_callable(fields, options, body):
    compiles(
        render_header(module("m", **fields), **options)
        + "const int scalar[] = TVMGEN_M_A_SHAPE;\n"
        + "int f(struct tvmgen_m_inputs in, struct tvmgen_m_outputs out, void* pool)"
        + f"{{ {body} }}\n"
    )


@pytest.mark.parametrize(
    ("compiler", "language"),
    [
        ("gcc", ("-xc", "-std=gnu99")),
        ("clang", ("-xc", "-std=c99")),
        ("g++", ("-xc++", "-std=gnu++20")),
    ],
)
def test_any_names_compile(compiler, language):
    tensors = tuple(map(tensor, HOSTILE))
    header = render_header(module(inputs=tensors, outputs=tensors), caller_owns_pool=True)
    assert header.count("void*") == 2 * len(HOSTILE) + 1
    no_inputs = render_header(module("9 */ Ünï", inputs=(), faults={1: "*/"}))
    compiles(INCLUDES + header + no_inputs, compiler, language)


def test_quantisation(tmp_path):
    scale = float(np.float32(1 / 255))
    inputs = (replace(tensor("x", dtype="int8"), quantization=Quantization(scale, -128)),)
    outputs = (replace(tensor("y", dtype="uint8"), quantization=Quantization(2.0, 0)),)
    made = module(inputs=inputs, outputs=outputs)
    compiles(
        render_header(made) + f"static_assert(TVMGEN_DEFAULT_X_SCALE == {scale.hex()});"
        "static_assert(1-TVMGEN_DEFAULT_X_ZERO_POINT == 129 && TVMGEN_DEFAULT_Y_SCALE == 2);",
        "clang",
        ("-xc++", "-std=c++17"),
    )
    write_archive([made], tmp_path / "m.tar")
    assert read_archive(tmp_path / "m.tar") == [made]
