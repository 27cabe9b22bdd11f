"""Calls a native function of any number of pointers."""

import ctypes
from collections.abc import Callable
from ctypes import c_int32, c_void_p

import llvmlite.binding as llvm

from mlfc.runtime.loader import link

_MAX_ARGUMENTS = 1024
"""The limit of ctypes."""


def pointer_function(address: int, count: int) -> Callable[..., int]:
    """The function at `address`, which takes `count` pointers and returns a status."""
    if count <= _MAX_ARGUMENTS:
        return ctypes.CFUNCTYPE(c_int32, *[c_void_p] * count)(address)
    library = link([_spreader(count)], {"function": address}, ["spread"])
    spread = ctypes.CFUNCTYPE(c_int32, c_void_p)

    def call(*pointers: int) -> int:
        return int(spread(library["spread"])((c_void_p * count)(*pointers)))

    return call


def _spreader(count: int) -> bytes:
    """An object whose `spread` takes an array of pointers, and passes each to `function`."""
    lines = [
        f"declare i32 @function({', '.join(['ptr'] * count)})",
        "define i32 @spread(ptr %array) nounwind {",
        *(f"%at{n} = getelementptr ptr, ptr %array, i64 {n}" for n in range(count)),
        *(f"%arg{n} = load ptr, ptr %at{n}" for n in range(count)),
        f"%status = call i32 @function({', '.join(f'ptr %arg{n}' for n in range(count))})",
        "ret i32 %status }",
    ]
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(opt=0, reloc="pic", codemodel="small")
    return bytes(machine.emit_object(llvm.parse_assembly("\n".join(lines), llvm.create_context())))
