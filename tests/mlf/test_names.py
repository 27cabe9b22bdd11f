"""Names stay text, whatever they contain."""

import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlfc.errors import OptionError
from mlfc.mlf import c_comment, c_names, c_string, module_name, relay_signature
from tests.external import tool
from tests.mlf.modules import tensor


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["serving_default_input:0", "/conv"], ["serving_default_input_0", "_conv"]),
        (["int", "class", "495", "", "é"], ["int_", "class_", "t495", "t", "t__"]),
        (["a.b", "a_b", "A_B", "a_b_1"], ["a_b_2", "a_b", "A_B_3", "a_b_1"]),
        (["x", "x", "workspace"], ["x", "x_1", "workspace_1"]),
    ],
)
def test_identifiers(names, expected):
    assert c_names(names) == expected


@given(st.lists(st.text("aA_1.é", max_size=3) | st.text()))
def test_identifiers_are_valid_and_distinct(names):
    identifiers = c_names(names)
    assert all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in identifiers)
    assert len({name.upper() for name in identifiers}) == len(names)
    assert c_names(identifiers) == identifiers


def test_module_names():
    assert module_name("My Model/v2") == module_name("my_model_v2") == "my_model_v2"
    for name in ("", "x" * 65, None):
        with pytest.raises(OptionError, match="module name"):
            module_name(name)


def test_strings_and_comments_survive_a_c_compiler(tmp_path):
    texts = ['"', "\\", "*/ oops /*", "/*/", "*", "??/", "???/\n", "é1", "\0007", "\u202e", "%s"]
    lines = [
        f"{c_comment(text)} fwrite({c_string(text)}, 1, sizeof {c_string(text)}, stdout);"
        for text in texts
    ]
    source = "#include <stdio.h>\nint main(void) {\n" + "\n".join(lines) + "\nreturn 0;\n}\n"
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-xc", "-", "-o", tmp_path / "echo"]
    subprocess.run([tool("gcc"), *flags], input=source.encode("ascii"), check=True)
    assert subprocess.check_output(tmp_path / "echo").decode() == "\0".join([*texts, ""])


def test_relay_signature():
    x, y = tensor("x:0", (1, 3)), tensor("y", (), "int8")
    assert relay_signature([x], [y]) == (
        'def @main(%x_0: Tensor[(1, 3), float32], output_tensor_names=["y"]) -> Tensor[(1), int8] {'
    )
    assert relay_signature([], [x, y]) == (
        'def @main(output_tensor_names=["x_0", "y"])'
        " -> (Tensor[(1, 3), float32], Tensor[(1), int8]) {"
    )
