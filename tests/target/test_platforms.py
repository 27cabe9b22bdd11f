"""A triple gives objects that its platform can use, or is refused."""

import pytest

import mlfc
from mlfc.codegen.llvm.backend import THREAD_POOL
from mlfc.target import parse_target
from tests.models import Net, normal

ELF, MACH_O = b"\x7fELF\x02\x01", b"\xcf\xfa\xed\xfe"
ELF32, COFF_X86, COFF_ARM = b"\x7fELF\x01\x01", b"\x64\x86", b"\x64\xaa"


def build(triple, **options):
    net = Net()
    net.MatMul(net.input(normal(64, 64)), normal(64, 64))
    return mlfc.build(net.model(), target=f"llvm -mtriple={triple}", **options).module


@pytest.mark.parametrize(
    "triple",
    """
    x86_64-msvc i686-pc-windows-msvc armv7-pc-windows-msvc wasm64-wasi wasm32-unknown-emscripten
    x86_64-wasi armv6-linux-gnueabihf armv7-linux-gnueabi armeb-linux-gnueabihf armv7-none-eabi
    x86_64-pc-windows-elf x86_64-pc-cygwin x86_64-pc-msys x86_64-unknown-uefi
    x86_64-linux-gnux32 x86_64-linux-muslx32 aarch64-linux-gnu_ilp32 aarch64_be-linux-gnu
    arm64_32-apple-watchos arm64e-apple-darwin x86_64-linux-gnu-coff x86_64-apple-darwin-elf
    x86_64-unknown-none-macho x86_64-linx-gnu
    """.split(),  # noqa: SIM905
)
def test_refused(triple):
    with pytest.raises(mlfc.OptionError, match="use the target 'c'"):
        build(triple)


@pytest.mark.parametrize(
    ("triple", "magic"),
    [
        ("x86_64-alpine-linux-musl", ELF),
        ("aarch64-none-linux-gnu", ELF),
        ("aarch64-linux-android24", ELF),
        ("amd64-unknown-freebsd14.1", ELF),
        ("aarch64", ELF),
        ("arm64-apple-macosx14.0", MACH_O),
        ("arm64-apple-ios17.0-simulator", MACH_O),
        ("x86_64-darwin", MACH_O),
        ("arm-linux-gnueabihf", ELF32),
        ("x86_64-w64-mingw32", COFF_X86),
        ("aarch64-pc-windows-msvc", COFF_ARM),
    ],
)
def test_objects_have_the_platforms_format(triple, magic):
    objects = [bytes(x) for name, x in build(triple, threads=2).files.items() if name[-2:] == ".o"]
    assert [x[: len(magic)] for x in objects] == [magic] * 4


@pytest.mark.parametrize("triple", ["aarch64-none-elf", "x86_64-unknown-none", "wasm32-wasi"])
def test_bare_metal_and_webassembly_have_one_thread(triple):
    module = build(triple)
    assert module.threads == 1
    assert THREAD_POOL not in module.files
    assert b"mlfc_parallel_for" not in module.files["codegen/host/lib/default_lib1.o"]
    with pytest.raises(mlfc.OptionError, match="needs POSIX threads"):
        build(triple, threads=2)


@pytest.mark.parametrize(
    ("written", "triple", "features"),
    [
        ("-mtriple=wasm32-wasip1", "wasm32-unknown-wasi", ("simd128",)),
        ("-mtriple=wasm32-wasip1-threads", "wasm32-unknown-wasi-threads", ("simd128",)),
        ("-mtriple=x86_64-w64-mingw32", "x86_64-pc-windows-gnu", ("sse2",)),
        ("-mcpu=cortex-a9", "armv7-unknown-linux-gnueabihf", ("neon",)),
        (
            "-mtriple=armv7l-linux-gnueabihf -mcpu=cortex-a76",
            "armv7-unknown-linux-gnueabihf",
            ("neon", "vfp4"),
        ),
    ],
)
def test_other_spellings(written, triple, features):
    target = parse_target(f"llvm {written}")
    assert (target.triple, target.features) == (triple, features)
    assert parse_target(str(target)) == target
