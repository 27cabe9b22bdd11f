"""The settled options of one build."""

from dataclasses import dataclass

from mlfc.errors import OptionError, UnsupportedError
from mlfc.mlf import ALIGNMENT, module_name
from mlfc.target import Target, parse_target, thread_count

_C_ALIGNMENT = 16


@dataclass(frozen=True)
class Options:
    target: Target
    name: str
    """As symbols and file names have it."""
    threads: int
    executor: str = "aot"
    interface: str = "c"
    workspace: str = "static"
    io_in_workspace: bool = False

    @property
    def prefix(self) -> str:
        return f"tvmgen_{self.name}"

    @property
    def workspace_alignment(self) -> int:
        return self._alignment(self.target.workspace_alignment)

    @property
    def constants_alignment(self) -> int:
        return self._alignment(self.target.constants_alignment)

    def _alignment(self, asked: int | None) -> int:
        return ALIGNMENT if self.target.kind == "llvm" else max(asked or _C_ALIGNMENT, 8)


def settle_options(
    target: str,
    name: str,
    threads: int | None,
    executor: str,
    interface: str,
    workspace: str,
    io_in_workspace: bool,
) -> Options:
    _check_choice("executor", executor, "aot", "graph")
    _check_choice("interface", interface, "c", "packed")
    _check_choice("workspace", workspace, "static", "caller")
    _check_choice("io_in_workspace", io_in_workspace, False, True)
    parsed = parse_target(target)
    if (executor, interface) != ("aot", "c"):
        raise UnsupportedError("only the AOT executor with the C interface is built; choose those")
    count = thread_count(parsed.num_cores if threads is None else threads)
    count = 1 if parsed.kind == "c" else count
    return Options(
        parsed, module_name(name), count, executor, interface, workspace, bool(io_in_workspace)
    )


def _check_choice(option: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise OptionError(f"{option} is {value!r}; choose {' or '.join(map(repr, choices))}")
