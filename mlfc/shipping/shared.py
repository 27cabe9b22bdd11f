"""Makes a module into a shared library and its header."""

import hashlib
import os
import re
from collections.abc import Iterator
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from mlfc.errors import OptionError, UnsupportedError
from mlfc.mlf import Blob, Module
from mlfc.mlf.description import write_description
from mlfc.mlf.names import pool_taking_symbol, symbol_prefix
from mlfc.mlf.templating import code_templates
from mlfc.shipping.link import link_library
from mlfc.shipping.platforms import SUFFIXES, platform_of
from mlfc.support.files import replacing, writing
from mlfc.support.forking import fork_waits
from mlfc.target.host import host_triple

if TYPE_CHECKING:
    from jinja2 import Environment

_MAX_CONSTANTS = (1 << 31) - (16 << 20)
_MAX_CELL = 400
_CODE = ("codegen/host/", "runtime/lib/", "runtime/include/")


def is_library_name(path: object) -> bool:
    """Whether its suffix asks for a shared library."""
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in SUFFIXES


def header_path(library: str | os.PathLike[str]) -> Path:
    """Where the header of that library goes."""
    return Path(library).with_suffix(".h")


def loader_path(library: str | os.PathLike[str]) -> Path:
    """Where the JavaScript that loads a WebAssembly library goes."""
    return Path(library).with_suffix(".mjs")


def triple_of(module: Module) -> str:
    """The platform that its library is for. C source is compiled for this machine."""
    return module.linkage.triple if module.linkage else host_triple()


def write_shared_library(module: Module, path: str | os.PathLike[str]) -> None:
    """Writes the library, and beside it its header and any loader."""
    header, suffix = library_header(module), platform_of(triple_of(module)).suffix
    if Path(path).suffix.lower() in {*SUFFIXES, ".h", ".mjs"} - {suffix}:
        raise OptionError(
            f"cannot write {path}: a library for {triple_of(module)} ends in {suffix}; name it so, "
            "or compile for another system with -mtriple"
        )
    files = {path: library_image(module, Path(path).stem), header_path(path): header.encode()}
    if suffix == ".wasm":
        files[loader_path(path)] = resources.files(__package__).joinpath("loader.mjs").read_bytes()
    for place, data in files.items():
        with writing(place), replacing(place) as file:
            file.write(data)


def library_header(module: Module) -> str:
    """The module's own header, and then what only a library has."""
    own = module.files.get(f"codegen/host/include/{symbol_prefix(module.name)}.h")
    if module.device or own is None:
        raise OptionError(
            "a shared library or a wheel holds a CPU's code, under the AOT executor with the C "
            "interface; compile with those, or export an archive"
        )
    return bytes(own).decode() + render("additions.h", module, pointers=[*_pointers(module)])


def library_image(module: Module, name: str = "model") -> bytes:
    """The library's file. It exports just what its header declares."""
    if module.constants_bytes > _MAX_CONSTANTS:
        raise UnsupportedError(
            f"the weights take {module.constants_bytes:,} bytes, and a library's code reaches only "
            "2 GiB; export an archive, which `mlfc.load` runs, or compress the weights"
        )
    prefix = symbol_prefix(module.name)
    declarations = re.sub(r"(?s)/\*.*?\*/", "", library_header(module))
    exports = sorted({f"{prefix}_error", *re.findall(rf"\b({prefix}_\w+)\(", declarations)})
    files: dict[str, Blob] = {
        x: module.files[x] for x in sorted(module.files) if x.startswith(_CODE)
    }
    digest = hashlib.sha256()
    for data in files.values():
        digest.update(data)
    source = render(
        "library.c",
        module,
        description=write_description(module, digest.hexdigest()),
        has_threads=any(name.startswith("runtime/lib/") for name in files),
        main=pool_taking_symbol(module),
        count=len([*_pointers(module)]),
    )
    # The description comes before the weights, where a reader soon finds it.
    return link_library(triple_of(module), {"library.c": source.encode(), **files}, exports, name)


def _pointers(module: Module) -> Iterator[str]:
    """What each argument of the module's main function points to."""
    for role, tensors, sizes in (
        ("input", module.inputs, module.input_sizes),
        ("output", module.outputs, module.output_sizes),
    ):
        yield from (f'the {role} "{x.name}"' for x in tensors)
        if sizes:
            yield f"an int64_t for each size of the {role}s: {', '.join(x.name for x in sizes)}"
    yield from (
        f"{x.size} bytes of workspace, aligned to {module.alignment}" for x in module.blocks
    )
    if module.states:
        start = "zeros, with each state's `initial` at its `offset`, as the description has them"
        start = start if any(x.initial for x in module.states) else "zeros"
        yield f"{module.state_bytes} bytes of state, aligned alike, which start as {start}"


@fork_waits()
def render(template: str, module: Module, **values: object) -> str:
    """The text of the file `<template>.jinja` for the module."""
    text = _templates().get_template(f"{template}.jinja")
    return text.render(module=module, prefix=symbol_prefix(module.name), **values)


@cache
def _templates() -> "Environment":
    return code_templates("mlfc.shipping", code=_markdown_code)


def _markdown_code(value: object) -> str:
    """One line that a name from the model can neither break out of nor overfill."""
    text = re.sub(r"[\s`]+", " ", str(value)).replace("|", r"\|")
    return f"`{text[:_MAX_CELL]}`" + " ..." * (len(text) > _MAX_CELL)
