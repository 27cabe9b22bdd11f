"""The commands and the header, for a classifier of strings."""

import subprocess
import tarfile

import numpy as np
import onnx
import pytest

from tests.frontend.onnx.test_labels import LINE, ML, WORDS, model_of, strings
from tests.models import Net

CLASSES = ["void*", "b??/", "ü"]


@pytest.fixture
def compiled(cli):
    net, labels = Net(), {"classlabels_strings": CLASSES}
    hot = net.OneHotEncoder(net.input(strings("cat", "yak"), "x"), cats_strings=WORDS, **ML)
    net.LinearClassifier(hot, outputs=2, **LINE, **labels, **ML)
    net.nodes[-1].output[0] = "label"
    net.ZipMap(net.nodes[-1].output[1], **labels, **ML)
    net.nodes[-1].output[0] = "odds"
    onnx.save(model_of(net, "label", "odds"), "m.onnx")
    np.savez("in.npz", x=["dög", "yak"])
    cli("compile m.onnx -o m.tar")


def test_run_inspect_and_verify(cli, compiled):
    assert f"columns: {CLASSES}" in cli("run m.tar --inputs in.npz").out
    cli("run m.tar -o out.npz --print-top 1")
    assert np.load("out.npz")["odds"].shape == (2, 3)
    assert "positions among 'cat'" in cli("inspect m.tar").out
    for flags in ("", " --inputs in.npz"):
        assert cli("verify m.onnx" + flags).out.count("agrees") == 2


def test_c_can_print_the_labels(compiled, tmp_path):
    with tarfile.open("m.tar") as archive:
        header = archive.extractfile("./codegen/host/include/tvmgen_default.h").read().decode()
    assert header.count("void*") == 3
    main = """#include <stdio.h>
        const char* labels[] = TVMGEN_DEFAULT_LABEL_LABELS, *keys[] = TVMGEN_DEFAULT_ODDS_KEYS;
        int main(void) { for (int i = 0; i < TVMGEN_DEFAULT_LABEL_LABEL_COUNT; i++)
            printf("%s %s ", labels[i], keys[i]); }"""
    (tmp_path / "main.c").write_text(header + main)
    subprocess.run(["cc", "-std=c99", "main.c", "-o", "main"], check=True)
    assert subprocess.check_output("./main").decode().split() == [*np.repeat(CLASSES, 2)]
