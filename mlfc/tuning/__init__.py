"""Chooses each kernel's schedule: from sketches, by estimate or by measurement."""

import importlib
from typing import TYPE_CHECKING, Any

from mlfc.support.forking import fork_waits

if TYPE_CHECKING:
    from mlfc.processes.pool import PopenPoolExecutor
    from mlfc.tuning.cluster import ClusterRunner
    from mlfc.tuning.measuring.builder import Builder, LocalBuilder
    from mlfc.tuning.measuring.measure import Job, Measurement
    from mlfc.tuning.measuring.runner import BoardRunner, LocalRunner, Runner
    from mlfc.tuning.search.scheduler import GradientBased, RoundRobin, TaskScheduler
    from mlfc.tuning.search.strategies import GuidedSearch, ReplayTrace
    from mlfc.tuning.sketches.space import ScheduleFunction
    from mlfc.tuning.tasks.context import SearchStrategy, TuneContext
    from mlfc.tuning.tasks.database import Database, JSONDatabase, Record
    from mlfc.tuning.tasks.workload import Workload

__all__ = [
    "BoardRunner",
    "Builder",
    "ClusterRunner",
    "Database",
    "GradientBased",
    "GuidedSearch",
    "JSONDatabase",
    "Job",
    "LocalBuilder",
    "LocalRunner",
    "Measurement",
    "PopenPoolExecutor",
    "Record",
    "ReplayTrace",
    "RoundRobin",
    "Runner",
    "ScheduleFunction",
    "SearchStrategy",
    "TaskScheduler",
    "TuneContext",
    "Workload",
]

_MODULES = {
    "mlfc.tuning.measuring.builder": ("Builder", "LocalBuilder"),
    "mlfc.tuning.cluster": ("ClusterRunner",),
    "mlfc.tuning.tasks.context": ("SearchStrategy", "TuneContext"),
    "mlfc.tuning.tasks.database": ("Database", "JSONDatabase", "Record"),
    "mlfc.tuning.measuring.measure": ("Job", "Measurement"),
    "mlfc.processes.pool": ("PopenPoolExecutor",),
    "mlfc.tuning.measuring.runner": ("BoardRunner", "LocalRunner", "Runner"),
    "mlfc.tuning.search.scheduler": ("GradientBased", "RoundRobin", "TaskScheduler"),
    "mlfc.tuning.search.strategies": ("GuidedSearch", "ReplayTrace"),
    "mlfc.tuning.sketches.space": ("ScheduleFunction",),
    "mlfc.tuning.tasks.workload": ("Workload",),
}
"""Each is imported on first use, so that compiling does not pay for the tuner."""


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            with fork_waits():
                return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
