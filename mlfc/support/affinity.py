"""The CPUs that the process may use. Linux keeps a mask for each thread, which new ones inherit."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_OPENMP_SETTINGS = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"


def process_cpus() -> set[int]:
    """Those that any of its threads may run on, or that OpenMP holds for threads to come."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cpus = os.sched_getaffinity(0)
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError):  # It has just ended.
                cpus |= os.sched_getaffinity(int(thread))
        if any(name in os.environ for name in _OPENMP_SETTINGS):
            cpus.update(_openmp_cpus())
    return cpus


def _openmp_cpus() -> Iterator[int]:
    """GNU's library binds the thread that loads it to one place, and alone remembers the others."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    for path in {*re.findall(r"(?m) (/.*/libgomp[^/\n]*)$", maps)}:
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(library.omp_get_num_places()):
                cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cpus)
                yield from cpus


@contextmanager
def room_for_threads(count: int) -> Iterator[None]:
    """What starts in here has all of the process's CPUs, if this thread has fewer than `count`."""
    with ExitStack() as stack:
        if hasattr(os, "sched_setaffinity") and len(own := os.sched_getaffinity(0)) < count:
            with suppress(OSError):
                if (wider := process_cpus()) != own:
                    os.sched_setaffinity(0, wider)
                    stack.callback(os.sched_setaffinity, 0, own)
        yield
