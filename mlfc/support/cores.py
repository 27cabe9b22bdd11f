"""How many threads this process can keep busy."""

import math
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path

from mlfc.errors import OptionError
from mlfc.support.affinity import process_cpus


def available_cores() -> int:
    """How many threads this process can keep busy, given its affinity and its CPU quota."""
    cores = len(process_cpus())
    quotas = cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    # Rounded down: once a quota is spent every thread stops, which costs more than one thread less.
    return max(1, min([cores, *map(math.floor, quotas)]))


def cpu_quotas(membership: Path, root: Path) -> Iterator[float]:
    """The limits, in cores, of this process's control groups and of all their ancestors."""
    for line in read_setting(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        leaf = Path(group.lstrip("/"))
        for ancestor in (leaf, *leaf.parents):
            if controllers:
                folder = root / "cpu" / ancestor
                words = [
                    read_setting(folder / "cpu.cfs_quota_us"),
                    read_setting(folder / "cpu.cfs_period_us"),
                ]
            else:
                words = read_setting(root / ancestor / "cpu.max").split()
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                yield int(words[0]) / int(words[1])


def read_setting(path: Path) -> str:
    """The text of a file of /proc or /sys, or nothing if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def thread_count(asked: object) -> int:
    """The number of threads that a user asked for, or else the cores available."""
    if asked is None:
        return available_cores()
    if not isinstance(asked, Integral) or isinstance(asked, bool) or not 0 < int(asked) <= 1024:
        raise OptionError(f"threads is {asked!r}; give a whole number from 1 to 1024")
    return int(asked)
