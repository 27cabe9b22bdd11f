"""The settled options of one build."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from mlfc.errors import OptionError
from mlfc.mlf import ALIGNMENT, POOL_NAME, module_name
from mlfc.mlf.device import DEVICE_TYPES
from mlfc.mlf.names import is_pool_name, symbol_prefix
from mlfc.target import Cores, Goal, Target, parse_target, shared_by, thread_count
from mlfc.target.cpus import vector_bytes
from mlfc.target.probes import probe_for
from mlfc.target.triples import has_threads

log = logging.getLogger("mlfc")

_LEAST_ALIGNMENT = 8


@dataclass(frozen=True)
class Options:
    """All that a build is told, apart from the model, its shapes and its records."""

    target: Target
    name: str
    """As symbols and file names have it."""
    threads: int
    executor: str = "aot"
    interface: str = "c"
    workspace: str = "static"
    io_in_workspace: bool = False
    max_ram: int | None = None
    """A bound on the bytes of the workspace, the state, the inputs and the outputs together."""
    rounding: str | None = None
    """How quantised layers round, if not by the rule of the model's format."""
    output_names: str = "model"
    link_params: bool = False
    """Whether the graph executor's weights are in its code, as the other executors' always are."""
    precision: str | None = None
    """The type below float32 in which products may take their operands."""
    pools: tuple[tuple[str, int | None], ...] = ()
    """The name of each part of the workspace and any limit on its bytes, in order of preference."""
    fallbacks: tuple[Target, ...] = ()
    """For a CPU that lacks `target`, the best first."""

    @property
    def variants(self) -> list["Options"]:
        """The options for each target's kernels, whose names must differ from the others'."""
        others = enumerate(self.fallbacks, start=1)
        first = replace(self, fallbacks=())
        return [first, *(replace(first, target=x, name=f"{self.name}_t{n}") for n, x in others)]

    @property
    def goal(self) -> Goal:
        is_free = self.max_ram is None and math.inf in self.pool_limits
        return Goal.SPEED if is_free else Goal.LEAST_RAM

    @property
    def cores(self) -> Cores | None:
        """None for a GPU or a microcontroller, and where RAM is short."""
        machine = self.target.machine
        is_fast = machine.vector_bytes and self.goal is Goal.SPEED
        return Cores(machine, self.threads) if is_fast else None

    @property
    def pool_names(self) -> list[str]:
        """A workspace that is in one piece is a pool too."""
        return [name for name, _ in self.pools] or [POOL_NAME]

    @property
    def pool_limits(self) -> list[float]:
        return [limit or math.inf for _, limit in self.pools] or [math.inf]

    @property
    def prefix(self) -> str:
        return symbol_prefix(self.name)

    @property
    def file_stem(self) -> str:
        """What precedes the number in the name of a file of code."""
        return "lib" if self.executor == "none" else f"{self.name}_lib"

    @property
    def caller_owns_workspace(self) -> bool:
        return self.workspace == "caller" or self.io_in_workspace

    @property
    def device_type(self) -> int:
        """DLPack's number for the device on which tensors live."""
        return DEVICE_TYPES[self.target.kind]

    @property
    def checks(self) -> bool:
        """Whether packed functions check their arguments."""
        return self.target.option("checks") != "0"

    @property
    def lenient(self) -> bool:
        """Whether they also serve C's consumers that pass bare data, and link no runtime."""
        return self.target.traits.bare_tensors and self.target.option("checks") is None

    @property
    def workspace_alignment(self) -> int:
        return self._alignment(self.target.workspace_alignment)

    @property
    def constants_alignment(self) -> int:
        return self._alignment(self.target.constants_alignment)

    def _alignment(self, asked: int | None) -> int:
        usual = self.target.traits.alignment
        return ALIGNMENT if usual is None else max(asked or usual, _LEAST_ALIGNMENT)


def settle_options(
    target: str | Sequence[str],
    *,
    name: str = "default",
    threads: int | None = None,
    executor: str = "aot",
    interface: str = "c",
    workspace: str | None = None,
    pools: Mapping[str, int | None] | None = None,
    io_in_workspace: bool = False,
    max_ram: int | None = None,
    rounding: str | None = None,
    output_names: str = "model",
    link_params: bool = False,
    precision: str | None = None,
) -> Options:
    """Check the arguments of `mlfc.build`, each alone and against the others."""
    limits = () if pools is None else _pools(pools)
    if workspace is None:
        workspace = "caller" if limits else "static"
    _check_choice("rounding", "onnx" if rounding is None else rounding, "onnx", "tflite-micro")
    _check_choice("precision", precision, None, "float16", "bfloat16")
    _check_choice("executor", executor, "aot", "graph", "none")
    _check_choice("interface", interface, "c", "packed")
    _check_choice("workspace", workspace, "static", "caller", "allocated")
    _check_choice("output_names", output_names, "model", "tvm")
    _check_choice("link_params", link_params, False, True)
    _check_choice("io_in_workspace", io_in_workspace, False, True)
    parsed, *fallbacks = _targets(target)
    if fallbacks and (executor != "aot" or io_in_workspace):
        raise OptionError(
            "each target has kernels and a memory plan of its own, which only the AOT executor "
            "hides; use that, without io_in_workspace, or give one target"
        )
    _check_choice("the target option -checks", parsed.option("checks") or "0", "0", "1")
    if limits and (parsed.machine.gpu or (executor, interface) != ("aot", "c")):
        raise OptionError(
            "pools need the AOT executor with the C interface, on a CPU; choose those, or leave "
            "pools out"
        )
    if limits and workspace == "allocated":
        raise OptionError(
            "an allocated workspace is one block, so it has no pools; leave workspace or pools out"
        )
    if executor != "aot" and (workspace != "static" or io_in_workspace):
        raise OptionError(
            f"workspace and io_in_workspace shape the AOT run function, which the executor "
            f"{executor!r} does not have; leave them out, or use the AOT executor"
        )
    if interface == "packed" and io_in_workspace:
        raise OptionError(
            "the packed interface takes inputs and outputs as arguments; leave io_in_workspace "
            "out, or use the C interface"
        )
    if workspace == "allocated" and io_in_workspace:
        raise OptionError(
            "an allocated workspace lasts for one run, so it cannot hold the inputs and outputs; "
            "leave workspace or io_in_workspace out"
        )
    if parsed.machine.gpu and executor == "graph" and link_params:
        raise OptionError(
            "a GPU's graph takes its weights from the parameter file; leave link_params out, or "
            "use the AOT executor"
        )
    plain = executor != "none" and (interface, workspace) == ("c", "static") and not io_in_workspace
    if parsed.machine.gpu and not plain:
        raise OptionError(
            "a GPU module owns its device memory, and has the executor 'aot' or 'graph' with the C "
            "interface; leave out interface, workspace and io_in_workspace, and choose one of those"
        )
    count = _threads(parsed, parsed.num_cores if threads is None else threads)
    limit = None if max_ram is None else _ram_limit(max_ram, parsed, executor)
    form = executor, interface, workspace, bool(io_in_workspace)
    rest = limit, rounding, output_names, bool(link_params)
    return Options(
        shared_by(parsed, count),
        module_name(name),
        count,
        *form,
        *rest,
        precision=precision,
        pools=limits,
        fallbacks=tuple(shared_by(x, count) for x in fallbacks),
    )


def _targets(given: str | Sequence[str]) -> list[Target]:
    """The best first: that has the widest vectors, and then the most features."""
    texts = given if isinstance(given, list | tuple) and given else [given]
    first, *others = targets = [parse_target(text) for text in texts]  # type: ignore[arg-type]
    if not others:
        return targets
    if any((x.kind, x.triple) != ("llvm", first.triple) for x in targets):
        raise OptionError(
            "several targets must all be 'llvm', with one -mtriple; compile the others apart"
        )
    if any(probe_for(x.triple, x.features) is None for x in targets):
        raise OptionError(
            f"code for {first.triple} cannot ask which CPU it runs on; give one target"
        )
    distinct: dict[tuple[str, ...], Target] = {}
    for x in targets:
        if (kept := distinct.setdefault(x.features, x)) is not x:
            log.warning("the target %s is left out, since it runs just where %s does", x, kept)
    ranked = distinct.values()
    return sorted(ranked, key=lambda x: (-vector_bytes(x.features), -len(x.features), x.features))


def _pools(pools: object) -> tuple[tuple[str, int | None], ...]:
    if not isinstance(pools, Mapping) or not pools:
        raise OptionError(f"pools is {pools!r}; give bytes by name, as in {{'fast': 16384}}")
    for name in pools:
        if not (isinstance(name, str) and is_pool_name(name)):
            raise OptionError(
                f"{name!r} cannot name a pool; give an identifier that C and C++ leave free, "
                "other than 'state'"
            )
    if len({name.upper() for name in pools}) < len(pools):
        raise OptionError("the names of pools become macros, so they must differ in upper case too")
    return tuple(
        (name, None if size is None else _bytes(f"the size of the pool {name}", size))
        for name, size in pools.items()
    )


def _bytes(option: str, size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, Integral) or int(size) <= 0:
        raise OptionError(f"{option} is {size!r}; give a positive whole number of bytes")
    return int(size)


def _ram_limit(max_ram: object, target: Target, executor: str) -> int:
    limit = _bytes("max_ram", max_ram)
    if target.machine.gpu:
        raise OptionError("max_ram does not apply to a GPU's memory; leave it out")
    if executor != "aot":
        raise OptionError("max_ram needs the AOT executor; choose that, or leave max_ram out")
    return limit


def _threads(target: Target, asked: int | None) -> int:
    count, threaded = thread_count(asked), has_threads(target.triple)
    if not threaded and asked is not None and count > 1:
        raise OptionError(
            f"the thread pool needs POSIX threads or Windows', which {target.triple} does not "
            "have; compile for one thread, or name in -mtriple an operating system or "
            "wasm32-wasi-threads"
        )
    return count if target.traits.threads and threaded else 1


def _check_choice(option: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise OptionError(f"{option} is {value!r}; choose {' or '.join(map(repr, choices))}")
