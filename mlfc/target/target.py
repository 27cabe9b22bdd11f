"""A target as the compiler uses it: what code may contain, and what the machine is good at."""

from dataclasses import dataclass
from enum import Enum, auto

from mlfc.target.cpus import BASE_CPUS
from mlfc.target.triples import arch_of


@dataclass(frozen=True)
class Gpu:
    """What one block of threads may use, and how many blocks run side by side."""

    max_threads: int
    shared_bytes: int
    warp_size: int
    compute_units: int
    unit_shared_bytes: int = 64 << 10
    """What the blocks on one compute unit have between them, as with `unit_threads`."""
    unit_threads: int = 1024
    has_warps: bool = False
    """Whether kernels may use `tir/instructions/warp.py`."""
    tensor_types: tuple[str, ...] = ()
    """Those that its tensor cores multiply."""
    tensor_rate: int = 0
    """The float16 multiply-adds of a unit's tensor cores in one cycle."""
    starts_early: bool = False
    """Whether a launch can start before the one before it ends, and wait for that itself."""


@dataclass(frozen=True)
class Machine:
    """The figures of one core that schedules are derived from."""

    vector_bytes: int
    """0 where code is scalar."""
    registers: int
    fma: bool
    fma_per_cycle: int
    """Full-width multiply-adds a cycle; without `fma`, pairs of a multiply and an add."""
    loads_per_cycle: int
    l1_bytes: int
    l2_bytes: int
    dot_products: tuple[str, ...] = ("multiply",)
    """The rows of `tir/instructions/dot.py` that the core has, best first."""
    matrix_products: tuple[str, ...] = ()
    """The rows of `tir/instructions/matrix.py` that it has, best first."""
    word_registers: int = 0
    """For a scalar target: its vector registers for simple arithmetic on int32 values."""
    gpu: Gpu | None = None
    narrow_floats: tuple[str, ...] = ()
    """The types below float32 that it stores, and converts from and to."""
    word_lanes: int = 0
    """How many values each of the `word_registers` holds."""
    float_vectors: bool = False
    """Whether they also hold float32 values, which they may flush to zero if subnormal."""
    float_registers: int = 0
    """For a scalar target: the registers that its floats have to themselves."""
    loop_bytes: int = 1 << 30
    """About the most code that an inner loop may have."""
    slow_last_cache: bool = False
    """Whether what leaves the second cache comes back little faster than from memory."""
    weight_price: float = 0
    """The cycles that a run must save to justify one more byte of weights, if those are fetched."""

    @property
    def only_length(self) -> int | None:
        """That of all its vectors, if they cannot be shorter, as RISC-V's can."""
        return None if "vmacc" in self.dot_products else self.word_lanes or None


@dataclass(frozen=True)
class Cores:
    """Those of a CPU with vectors and caches, among which a build shares its work."""

    machine: Machine
    count: int


class Goal(Enum):
    """What a build favours."""

    SPEED = auto()
    LEAST_RAM = auto()
    """No memory is spent on speed."""


@dataclass(frozen=True)
class Traits:
    """How the kinds of target differ, for the steps that all of them share."""

    threads: bool = False
    """Whether kernels share their loops among threads of the host."""
    alignment: int | None = None
    """That of the workspace and the constants, unless the target's options give another. With None
    it is the archive's own."""
    scarce_ram: bool = False
    """Whether it pays to follow each kernel's accesses, so that buffers can overlap further."""
    overlap: bool = False
    """Whether a kernel's result may lie over its arguments."""
    bare_tensors: bool = False
    """Whether a packed function's callers may set only `data`, and link no runtime."""


_TRAITS = {
    "llvm": Traits(threads=True, overlap=True),
    "c": Traits(alignment=16, scarce_ram=True, overlap=True, bare_tensors=True),
    "cuda": Traits(),
    "rocm": Traits(),
    "opencl": Traits(),
    "vulkan": Traits(),
}


@dataclass(frozen=True)
class Target:
    """What to compile for. `parse_target` makes one, and `str` gives its canonical text.

    An `llvm` target is compiled for `base_cpu` plus exactly `features`. `tune_cpu` only orders
    instructions, so `features` is all that a machine needs in order to run the code.
    """

    kind: str
    options: tuple[tuple[str, str], ...]
    """In canonical order: `keys`, then the rest by name."""
    features: tuple[str, ...]
    """Sorted and closed under implication, in LLVM's spelling without the `+`."""
    machine: Machine

    def __str__(self) -> str:
        words = (f"-{k}='{v}'" if v.split() != [v] else f"-{k}={v}" for k, v in self.options)
        return " ".join([self.kind, *words])

    def option(self, name: str) -> str | None:
        return dict(self.options).get(name)

    @property
    def traits(self) -> Traits:
        return _TRAITS[self.kind]

    @property
    def triple(self) -> str:
        """Empty except for `llvm`, as are `base_cpu` and `tune_cpu`."""
        return self.option("mtriple") or ""

    @property
    def arch(self) -> str | None:
        return arch_of(self.triple) or None

    @property
    def base_cpu(self) -> str:
        return BASE_CPUS[self.arch] if self.arch else ""

    @property
    def tune_cpu(self) -> str:
        if not self.arch:
            return ""
        cpu = self.option("mcpu") or self.base_cpu
        # These name instruction sets; LLVM would tune for the oldest core that has each.
        return "generic" if cpu.startswith("x86-64") else cpu

    @property
    def num_cores(self) -> int | None:
        """The thread count to schedule for, where the target states one."""
        return self._number("num-cores")

    @property
    def workspace_alignment(self) -> int | None:
        return self._number("workspace-byte-alignment")

    @property
    def constants_alignment(self) -> int | None:
        return self._number("constants-byte-alignment")

    def _number(self, name: str) -> int | None:
        value = self.option(name)
        return None if value is None else int(value)
