"""What firmware must know of a module: its sources, how to call it, and the calls that it makes."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from mlfc.boards.board import Board, BoardError
from mlfc.mlf import Blob, KernelInfo, Module

STACK_BYTES = 64 * 1024

_FOLDERS = {"codegen/host/src": "src", "codegen/host/include": "include"}


@dataclass(frozen=True)
class Firmware:
    module: Module
    prefix: str
    files: dict[str, Blob]
    """The model's sources and header, under `src/` and `include/`."""
    caller_owns_pool: bool
    io_in_workspace: bool
    calls: tuple[KernelInfo, ...]

    @property
    def workspace_bytes(self) -> int:
        """With the inputs and outputs, wherever they lie."""
        ports = () if self.io_in_workspace else (*self.module.inputs, *self.module.outputs)
        return self.module.workspace_bytes + sum(port.nbytes for port in ports)


def describe(module: Module, board: Board) -> Firmware:
    """Refuses a module that the board cannot run."""

    def refusal(cause: str, remedy: str) -> BoardError:
        return BoardError(f"the module {module.name!r} {cause}; {remedy}")

    if module.target.partition(" ")[0] != "c":
        raise refusal(
            f"was compiled for {module.target!r}, and a board needs C source",
            f"compile it again with --target '{board.target}'",
        )
    prefix = f"tvmgen_{module.name}"
    files = {
        f"{_FOLDERS[str(path.parent)]}/{path.name}": data
        for name, data in module.files.items()
        if str((path := PurePosixPath(name)).parent) in _FOLDERS
        and re.fullmatch(r"\w+\.[ch]", path.name)
    }
    # The header is what tells an application how to call, so it is what tells us.
    header = _text(files.get(f"include/{prefix}.h", b""))

    def declares(start: str) -> bool:
        return f"\n{start}" in header

    if module.executor != "aot" or not declares(f"int32_t {prefix}_run("):
        raise refusal(
            "has no C interface for firmware to call",
            "compile it again with --executor aot and the C interface, which are the defaults",
        )
    if declares(f"struct {prefix}_dims"):
        raise refusal(
            "has dynamic dimensions, and a board project needs static ones",
            "compile it again with one size for each, as in --dim NAME=N",
        )
    firmware = Firmware(
        module,
        prefix,
        files,
        caller_owns_pool=declares(f"struct {prefix}_workspace_pools {{"),
        io_in_workspace=declares(f"struct {prefix}_inputs {prefix}_map_inputs("),
        calls=_calls(module, "".join(map(_text, files.values()))),
    )
    for memory, needed, size in (
        ("RAM", firmware.workspace_bytes, board.ram.size - STACK_BYTES),
        ("flash", module.constants_bytes, board.flash.size),
    ):
        if needed > size:
            raise refusal(
                f"needs {needed:,} bytes of {memory}, and the board {board.name} has {size:,}",
                "quantise the model, or choose a larger board",
            )
    return firmware


def _text(data: Blob) -> str:
    return bytes(data).decode(errors="replace")


def _calls(module: Module, source: str) -> tuple[KernelInfo, ...]:
    """The kernel that is called last before each use of the profiler's hook."""
    kernels = {kernel.name: kernel for kernel in module.kernels}
    calls, latest = [], None
    for name in re.findall(r"\b(tvmgen_\w+(?=\()|MLFC_AFTER_CALL(?=\(\d))", source):
        if name == "MLFC_AFTER_CALL" and latest:
            calls.append(latest)
        latest = kernels.get(name, latest)
    return tuple(calls)
