"""The emulated boards: each one's toolchain, memory map and counters."""

import shutil
from dataclasses import dataclass

from mlfc.errors import Error, OptionError

_MIB = 1 << 20


class BoardError(Error):
    """Firmware cannot be built for a board, or did not finish on it."""


@dataclass(frozen=True)
class Toolchain:
    prefix: str
    emulator: str
    startup: str
    """The template of the start-up code."""
    packages: str
    """Debian's names for the compiler, its C library and the emulator."""


@dataclass(frozen=True)
class Region:
    origin: int
    size: int


@dataclass(frozen=True)
class Clock:
    """Under `-icount` each instruction takes 2**`shift` ns, so a clock counts instructions.

    The fine counter has 32 bits. The coarse one tells how often it wrapped.
    """

    shift: int
    fine_hertz: int
    fine_address: int | None
    """None where the core has a register for it."""
    coarse_hertz: int
    coarse_address: int


@dataclass(frozen=True)
class Board:
    """An emulated microcontroller, and how to build for it and count its instructions."""

    name: str
    machine: str
    """QEMU's name."""
    target: str
    """The target whose kernels suit the core."""
    toolchain: Toolchain
    flags: str
    boot: int
    """The address at which the core looks for its vector table or first instruction."""
    flash: Region
    ram: Region
    clock: Clock


_ARM = Toolchain(
    prefix="arm-none-eabi-",
    emulator="qemu-system-arm",
    startup="startup_arm.c",
    packages="gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm",
)
_RISCV = Toolchain(
    prefix="riscv64-unknown-elf-",
    emulator="qemu-system-riscv32",
    startup="startup_riscv.c",
    packages="gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf qemu-system-misc",
)

BOARDS = (
    Board(
        name="cortex-m4",
        machine="mps2-an386",
        target="c -mcpu=cortex-m4",
        toolchain=_ARM,
        flags="-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16",
        boot=0,
        flash=Region(0, 4 * _MIB),
        ram=Region(0x2000_0000, 4 * _MIB),
        clock=Clock(7, 25_000_000, 0x4002_8018, 1, 0x4002_8010),
    ),
    Board(
        name="cortex-m55",
        machine="mps3-an547",
        target="c -mcpu=cortex-m55",
        toolchain=_ARM,
        flags="-mcpu=cortex-m55 -mthumb -mfloat-abi=hard",
        boot=0,
        flash=Region(0x0100_0000, 2 * _MIB),
        ram=Region(0x2100_0000, 4 * _MIB),
        clock=Clock(7, 20_000_000, 0x4930_2018, 1, 0x4930_2010),
    ),
    Board(
        name="rv32",
        machine="virt",
        target="c -march=rv32imac",
        toolchain=_RISCV,
        flags="-march=rv32imac -mabi=ilp32 --specs=picolibc.specs",
        boot=0x8000_0000,
        flash=Region(0x8000_0000, 32 * _MIB),
        ram=Region(0x8400_0000, 32 * _MIB),
        clock=Clock(0, 1_000_000_000, None, 10_000_000, 0x0200_BFF8),
    ),
)


def find_board(name: str) -> Board:
    """The board that goes by a name, ours or QEMU's."""
    for board in BOARDS:
        if name in (board.name, board.machine):
            return board
    known = ", ".join(f"{board.name} ({board.machine})" for board in BOARDS)
    raise OptionError(f"there is no board {name!r}; choose one of {known}")


def install_hint(board: Board) -> str:
    """Advice, for a message, on the packages that hold the board's tools."""
    return f"on Debian or Ubuntu, run: sudo apt-get install make {board.toolchain.packages}"


def require_tools(board: Board) -> None:
    """Raise `BoardError` unless make, the board's compiler and its emulator are on the path."""
    tools = "make", f"{board.toolchain.prefix}gcc", board.toolchain.emulator
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise BoardError(
            f"the board {board.name} needs {', '.join(missing)}; {install_hint(board)}"
        )
