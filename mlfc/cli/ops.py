"""`--ops`: runs the user's Python files, so that their `mlfc.register_op` calls take effect."""

import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated

from typer import Option

from mlfc.errors import Error, OptionError
from mlfc.support.files import HEAD_BYTES, mistaken_for

OpsFiles = Annotated[
    list[Path] | None,
    Option(
        "--ops", metavar="FILE.py", help="Run this first, for its register_op calls. Repeatable."
    ),
]
"""`--ops`."""


def load_ops(paths: Sequence[Path] | None) -> list[Path]:
    """Runs each file in turn. Gives those and the neighbours that they import, to be spared."""
    sources: list[Path] = []
    for number, path in enumerate(paths or ()):
        text, real = _read(path), path.resolve()
        # No neighbour may then stand in for a module that the compiler needs.
        import_module("mlfc.frontend.onnx.custom")
        module = ModuleType(f"mlfc_ops_{number}")
        module.__file__ = str(real)
        # A dataclass looks its module up.
        sys.modules[module.__name__] = module
        with _importing_from(real.parent) as neighbours:
            try:
                exec(compile(text, path, "exec", dont_inherit=True), vars(module))
            except (Exception, SystemExit) as error:
                raise OptionError(_failure(path, error)) from error
        sources += [path, *neighbours]
    return sources


def _read(path: Path) -> bytes:
    """As bytes, of which Python itself finds the encoding and the line ends."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}; give --ops a .py file") from error
    if kind := mistaken_for(text[:HEAD_BYTES]):
        raise OptionError(f"{path} defines no operators: it is {kind}")
    if b"\0" in text:
        raise OptionError(f"{path} is not Python in UTF-8; give --ops a .py file, saved as that")
    return text


@contextmanager
def _importing_from(folder: Path) -> Iterator[list[Path]]:
    """The block imports from the folder first, as a script does. Then the list has those files."""
    files: list[Path] = []
    known, wrote = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    # Bytecode is trusted by its source's size and second, so a quick edit could be missed.
    sys.dont_write_bytecode = True
    try:
        yield files
    finally:
        sys.dont_write_bytecode = wrote
        # A definition may yet import when it is called, but must shadow nothing of ours.
        sys.path.append(str(folder))
        sys.path.remove(str(folder))
        # The next file may have other neighbours of the same names.
        for name in _found_in(folder, set(sys.modules) - known):
            if file := getattr(sys.modules.pop(name), "__file__", None):
                files.append(Path(file))


def _found_in(folder: Path, modules: Iterable[str]) -> list[str]:
    """Those of the modules that are, or are in a package that is, directly in the folder."""

    def is_there(name: str) -> bool:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        places = spec and (spec.submodule_search_locations or [spec.origin])
        return any(x and Path(x).parent == folder for x in places or ())

    tops = set(filter(is_there, modules))
    return [x for x in modules if x.partition(".")[0] in tops]


def _failure(path: Path, error: BaseException) -> str:
    """Names the innermost line that is the user's own."""
    folder = path.resolve().parent
    lines = [(x.filename, x.lineno) for x in traceback.extract_tb(error.__traceback__)]
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, SyntaxError):
        lines.append((error.filename or "", error.lineno))
        cause = f"{type(error).__name__}: {error.msg}"
    own = [
        f"{file}, line {line}"
        for file, line in lines
        if line and (file == str(path) or Path(file).parent == folder)
    ]
    place = own[-1] if own else path
    if isinstance(error, Error):
        return f"{place}: {error}"
    return f"{place}: {cause}; correct it, since --ops runs this file"
