"""The Vulkan API through ctypes, as the C host's header declares it."""

import ctypes
import functools
import re
from collections.abc import Sequence
from importlib import resources
from types import SimpleNamespace
from typing import Any

from mlfc.runtime.gpu.device import DriverError

VARIABLE = "MLFC_VULKAN_DEVICE"
INSTALL = "install your GPU's Vulkan driver, or mesa-vulkan-drivers to run on the CPU"

_HEADER = (resources.files("mlfc.runtime.gpu") / "c" / "mlfc_vulkan_api.h").read_text()
_SMALLER = "free some of the device's memory, or compile for a smaller batch"
_OTHER = f"choose another device with {VARIABLE}"
_ERRORS = {
    -1: ("VK_ERROR_OUT_OF_HOST_MEMORY", _SMALLER),
    -2: ("VK_ERROR_OUT_OF_DEVICE_MEMORY", _SMALLER),
    -3: ("VK_ERROR_INITIALIZATION_FAILED", INSTALL),
    -4: ("VK_ERROR_DEVICE_LOST", "load the model again, or a smaller one if a run timed out"),
    -9: ("VK_ERROR_INCOMPATIBLE_DRIVER", INSTALL),
}

VK = SimpleNamespace(**{k: int(x, 0) for k, x in re.findall(r"VK_(\w+) = (\w+),", _HEADER)})
"""The constants, without their prefix."""
_STRUCTURE_TYPES = {k: int(x) for k, x in re.findall(r"(\w+)_TYPE = (\d+),", _HEADER)}
STRUCTS = {
    name: body for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", _HEADER, re.S)
}
"""The C of each one's members."""


@functools.cache
def c_type(name: str) -> Any:
    """The ctypes class of a type, as the header spells it."""
    if name.endswith("*") or name == "void":
        return None if name == "void" else ctypes.c_void_p
    if name not in STRUCTS:
        return getattr(ctypes, f"c_{name}".replace("_t", "") if "int" in name else f"c_{name}")
    members = STRUCTS[name].replace("VK_HEAD", "uint32_t sType; void* pNext;")
    fields = [
        (member, c_type(kind) * int(length) if length else c_type(kind))
        for kind, names in re.findall(r"(?:const )?(\S+) (.*?);", members)
        for member, length in re.findall(r"(\w+)(?:\[(\d+)\])?", names)
    ]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def new(name: str, **members: object) -> Any:
    """A struct, with its `sType`. A pointer is given as the ctypes object that it points to."""
    struct = c_type(name)()
    struct.sType, struct.referents = _STRUCTURE_TYPES.get(name), members
    kinds = dict(struct._fields_)
    for member, value in members.items():
        is_pointer = kinds[member] is ctypes.c_void_p and value is not None
        setattr(struct, member, ctypes.addressof(value) if is_pointer else value)  # type: ignore[arg-type]
    return struct


def array(name: str, items: Sequence[object]) -> Any:
    """A C array of the type that has this name."""
    return (c_type(name) * len(items))(*items)


class Loader:
    """Calling it calls an entry point by name, and raises unless that succeeds.

    A ctypes object is passed by its address.
    """

    def __init__(self, path: str) -> None:
        try:
            library = ctypes.CDLL(path)
        except OSError as error:
            raise DriverError(f"the Vulkan loader is not installed ({error}); {INSTALL}") from None
        self._entries = {}
        for result, name, parameters in re.findall(r"X\((\w+), (vk\w+),[\s\\]*\((.*)\)\)", _HEADER):
            if not hasattr(library, name):
                raise DriverError(f"{path} lacks {name}; update it to Vulkan 1.1")
            prototype = ctypes.CFUNCTYPE(c_type(result), *map(c_type, parameters.split(", ")))
            self._entries[name] = prototype((name, library))

    def __call__(self, name: str, *args: Any) -> None:
        values = (x if x is None or isinstance(x, int) else ctypes.byref(x) for x in args)
        if status := self._entries[name](*values):
            meaning, remedy = _ERRORS.get(status, ("a Vulkan error", _OTHER))
            raise DriverError(f"{name} failed with {meaning} ({status}); {remedy}")

    def filled(self, kind: str, name: str, *args: object) -> Any:
        """What the call stores through its last parameter."""
        self(name, *args, result := new(kind) if kind in STRUCTS else c_type(kind)())
        return result if kind in STRUCTS else result.value

    def listed(self, kind: str, name: str, *args: object) -> list[Any]:
        self(name, *args, count := ctypes.c_uint32(), None)
        self(name, *args, count, items := (c_type(kind) * count.value)())
        return list(items[: count.value])
