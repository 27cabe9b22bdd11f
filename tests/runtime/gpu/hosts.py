"""Runs a model from either host, on a loader that stands in front of the real one."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import mlfc
from mlfc.errors import ArchiveError
from tests.c_programs import Driver, link, parse_outputs, unpack
from tests.external import tool
from tests.models import Net, normal


def interposed(library, source, folder):
    """It takes its other functions from a copy of the real library, which has another name."""
    ctypes.CDLL(library)
    stem = library.removesuffix("1")
    path = re.search(rf"/\S+/{re.escape(stem)}\S*", Path("/proc/self/maps").read_text())[0]
    real, names = folder / f"{stem}9", (f"{stem}{n}\0".encode() for n in (1, 9))
    real.write_bytes(Path(path).read_bytes().replace(*names))
    flags = ["-shared", "-fPIC", f'-DLOADER="{real}"', f"-Wl,--no-as-needed,-rpath,{folder}"]
    subprocess.run([tool("gcc"), *flags, source, real, "-ldl", "-o", folder / library], check=True)
    return folder / library


def c_driver(library, folder, *flags, compiler="gcc"):
    """The program of main.c, linked to the library's module."""
    module = library.module
    unpack(folder, library)
    sizes = ", ".join(str(x.nbytes) for x in (*module.inputs, *module.outputs))
    (folder / "sizes.h").write_text(f"#define SIZES {sizes}\n#define INPUTS {len(module.inputs)}\n")
    main, flags = Path(__file__).with_name("main.c"), [*flags, f"-D{module.executor.upper()}"]
    return Driver(module, link(folder, main, *flags, "-ldl", compiler=compiler))


def c_runner(library, folder):
    """A function from feeds to outputs, through a C program. A refusal is an `ArchiveError`."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    program = c_driver(library, folder)

    def run(feeds):
        if (done := program.start(feeds)).returncode:
            raise ArchiveError(done.stderr.decode())
        return parse_outputs(library.module, done.stdout)

    return run


def run_from(host, folder, model, feeds, **options):
    library = mlfc.build(model, **options)
    return c_runner(library, folder)(feeds) if host == "c" else mlfc.load(library).run(feeds)


def layers():
    """Three weights of 4 KiB, and tensors of 2 KiB."""
    net = Net()
    x = net.input(normal(16, 32))
    for seed in range(3):
        x = net.MatMul(x, normal(32, 32, seed=seed))
    return net.model(), net.feeds
