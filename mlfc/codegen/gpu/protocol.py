"""What differs between kinds of GPU, under the one back end and its plan of launches."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from mlfc.codegen.program import KernelCode
from mlfc.mlf import Blob
from mlfc.mlf.shaders import Shader
from mlfc.tir.stmt import Function


class DeviceFiles(NamedTuple):
    """The members that hold a module's kernels."""

    files: Mapping[str, Blob]
    images: tuple[str, ...]
    """Those that a driver loads. The host code includes them."""
    shaders: tuple[Shader, ...] = ()


class DeviceCompiler(Protocol):
    """From kernels to the files of an archive."""

    primitives: frozenset[str]
    """Those that it can print."""

    def compile_kernel(self, function: Function) -> KernelCode: ...

    def link(self, kernels: Mapping[Function, KernelCode]) -> DeviceFiles: ...
