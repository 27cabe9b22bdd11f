"""Links the objects of an `llvm` module into this process, with its weights and its threads."""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from mlfc.errors import ArchiveError
from mlfc.mlf import AFTER_CALL, ALIGNMENT, Linkage, Module
from mlfc.mlf.names import symbol_prefix
from mlfc.runtime.loader import link
from mlfc.runtime.memory import LoadedWeights
from mlfc.support.affinity import room_for_threads
from mlfc.target import missing_features, runs_here


class LinkedCode:
    """The module's functions, with a thread pool of their own."""

    def __init__(
        self, module: Module, symbols: Sequence[str], threads: int, after_call: int | None = None
    ) -> None:
        self._stop: Callable[[], object] | None = None
        linkage = module.linkage
        assert linkage is not None
        _check_machine(linkage)
        imports = {AFTER_CALL: after_call} if after_call else {}
        self._constants = None
        if holder := linkage.constants_member:
            self._constants = _constants(module, holder, linkage.constants_offset)
            imports[f"{symbol_prefix(module.name)}_constants"] = self._constants.address
        self._errors = deque([b""], maxlen=1)
        self._report = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._errors.append)
        imports["TVMAPISetLastError"] = ctypes.cast(self._report, ctypes.c_void_p).value or 0
        objects = (bytes(module.files[member]) for member in linkage.objects)
        # Only the code itself knows what each of several targets needs.
        why = f"{symbol_prefix(module.name)}_error"
        symbols = [*symbols, why] if module.fallbacks else symbols
        try:
            self._library = link(objects, imports, (*symbols, "mlfc_pool_start", "mlfc_pool_stop"))
        except RuntimeError as error:
            raise ArchiveError(
                f"the code of {module.name!r} does not link: {error}; load any packed function "
                "that it calls, or build the archive again"
            ) from error

        if module.fallbacks and (problem := ctypes.CFUNCTYPE(ctypes.c_char_p)(self[why])()):
            raise ArchiveError(problem.decode())
        self._threads, self._process = threads, 0
        self._start = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32)(self["mlfc_pool_start"])
        self._stop = ctypes.CFUNCTYPE(None)(self["mlfc_pool_stop"])

    def __del__(self) -> None:
        # The workers must leave the code before it is freed. `weakref.finalize` would not see to
        # that in an exit handler.
        if self._stop:
            self._stop()

    def __getitem__(self, symbol: str) -> int:
        return int(self._library[symbol])

    def last_error(self) -> bytes:
        """Why a packed function last refused its arguments."""
        return self._errors[0]

    def prepare(self) -> None:
        """Start the workers, if this process has none: those of a parent do not survive fork."""
        if self._constants:
            self._constants.check()
        if self._process != os.getpid():
            with room_for_threads(self._threads):
                self._start(self._threads)
            self._process = os.getpid()


def _check_machine(linkage: Linkage) -> None:
    if not runs_here(linkage.triple):
        raise ArchiveError(
            f"the archive is for {linkage.triple}, which this machine is not; run it there, or "
            "compile it again with the target 'llvm'"
        )
    if missing := missing_features(linkage.features):
        raise ArchiveError(
            f"the archive needs CPU features that this machine lacks: {', '.join(missing)}; "
            "compile it again here, or for an older CPU with -mcpu"
        )


def _constants(module: Module, member: str, offset: int) -> LoadedWeights:
    stored = np.frombuffer(module.files.get(member, b""), np.uint8)
    stored = stored[offset:][: module.constants_bytes]
    if stored.size != module.constants_bytes:
        raise ArchiveError(f"the constants of {module.name!r} are cut short; build it again")
    return LoadedWeights(stored, ALIGNMENT)
