"""Makes a wheel of a module's shared library, and of the part of mlfc's runtime that loads one."""

import base64
import hashlib
import keyword
import os
import re
import sys
import time
import zipfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path, PurePosixPath

from mlfc.errors import OptionError
from mlfc.mlf import Module
from mlfc.mlf.archive import export_time
from mlfc.shipping.platforms import platform_of
from mlfc.shipping.shared import library_header, library_image, render, triple_of
from mlfc.shipping.tags import platform_tag
from mlfc.support.files import replacing, writing

_LOADER = "runtime/shared.py"
_IMPORT = re.compile(r"(?m)^( *)from mlfc\.([\w.]+) import ")
_NUMBER = "(0|[1-9][0-9]*)"
_VERSION = re.compile(
    rf"{_NUMBER}(\.{_NUMBER})*((a|b|rc){_NUMBER})?(\.post{_NUMBER})?(\.dev{_NUMBER})?"
    r"(\+[a-z0-9]+(\.[a-z0-9]+)*)?"
)
"""PEP 440's normal form."""
_ZIP_EPOCH = 315532800
_MAX_DEFLATED = 32 << 20
"""Weights shrink by a tenth, and take long to."""


def check_package(package: object, version: object) -> None:
    """Refuses a name that Python could not import, and a version that pip could not read."""
    is_name = isinstance(package, str) and re.fullmatch(r"[A-Za-z](\w*[^\W_])?", package, re.ASCII)
    taken = {"mlfc", "ml_dtypes", "numpy", *keyword.kwlist, *sys.stdlib_module_names}
    if not is_name or package in taken:
        raise OptionError(
            f"{package!r} cannot name the package; give a name that Python can import and has not "
            "taken, such as 'my_model', in package= (--package)"
        )
    if not (isinstance(version, str) and _VERSION.fullmatch(version)):
        raise OptionError(f"the version is {version!r}; give one such as '1.2.0'")


def write_wheel(module: Module, folder: str | os.PathLike[str], package: str, version: str) -> Path:
    """Writes the wheel into the folder, which it creates if need be, and returns its path."""
    check_package(package, version)
    if not isinstance(folder, str | os.PathLike) or os.fspath(folder).endswith(".whl"):
        raise OptionError(f"cannot write to {folder}: a wheel names itself, so give its folder")
    header, image, triple = library_header(module), library_image(module), triple_of(module)
    tag = f"py3-none-{platform_tag(triple, image)}"
    # Not an identifier, so that Python does not take the file for an extension module.
    library = f"lib-model{platform_of(triple).suffix}"
    values = {"package": package, "version": version, "library": library}
    readme = render("README.md", module, **values)
    tensors = *module.inputs, *module.outputs, *(x.tensor for x in module.states)
    narrow = any(x.dtype.type.__module__ == "ml_dtypes" for x in tensors)
    stem = f"{re.sub('_+', '_', package).lower()}-{version}"
    texts = {
        f"{package}/__init__.py": render("__init__.py", module, **values),
        f"{package}/py.typed": "",
        f"{package}/README.md": readme,
        f"{package}/model.h": header,
        **{f"{package}/_mlfc/{name}": text for name, text in runtime_sources().items()},
        f"{stem}.dist-info/METADATA": render("METADATA", module, narrow=narrow, **values) + readme,
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nGenerator: mlfc\nRoot-Is-Purelib: false\n"
        f"Tag: {tag}\n",
    }
    members = {name: text.encode(errors="replace") for name, text in texts.items()}
    members = {f"{package}/{library}": image, **members}
    path = Path(folder, f"{stem}-{tag}.whl")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_zip(path, _with_record(members, f"{stem}.dist-info/RECORD"))
    return path


def runtime_sources() -> dict[str, str]:
    """The loader's file and all that it imports, by path, with their imports made relative."""
    root, sources, pending = resources.files("mlfc"), dict[str, str](), [_LOADER]
    while pending:
        if (name := pending.pop()) not in sources:
            text = root.joinpath(name).read_text("utf-8")
            pending += (f"{x[2].replace('.', '/')}.py" for x in _IMPORT.finditer(text))
            dots = "." * len(PurePosixPath(name).parts)
            sources[name] = _IMPORT.sub(rf"\1from {dots}\2 import ", text)
    # mlfc's own packages import far more than this needs.
    packages = {str(x / "__init__.py"): "" for name in sources for x in PurePosixPath(name).parents}
    return dict(sorted((packages | sources).items()))


def _with_record(members: Mapping[str, bytes], record: str) -> dict[str, bytes]:
    def line(name: str) -> str:
        digest = base64.urlsafe_b64encode(hashlib.sha256(members[name]).digest()).rstrip(b"=")
        return f"{name},sha256={digest.decode()},{len(members[name])}\n"

    return {**members, record: "".join([*map(line, members), f"{record},,\n"]).encode()}


def _write_zip(path: Path, members: Mapping[str, bytes]) -> None:
    moment = time.gmtime(min(max(export_time(), _ZIP_EPOCH), 2**32))[:6]
    with replacing(path) as file, zipfile.ZipFile(file, "w") as wheel:
        for name, data in members.items():
            info = zipfile.ZipInfo(name, moment)
            info.create_system, info.external_attr = 3, 0o100644 << 16
            is_small = len(data) <= _MAX_DEFLATED
            wheel.writestr(info, data, zipfile.ZIP_DEFLATED if is_small else zipfile.ZIP_STORED)
