"""Chooses each kernel's schedule: from sketches, by estimate or by measurement."""

import importlib
from typing import TYPE_CHECKING, Any

from mlfc.forking import fork_waits

if TYPE_CHECKING:
    from mlfc.tuning.builder import Builder, LocalBuilder
    from mlfc.tuning.cluster import ClusterRunner
    from mlfc.tuning.context import SearchStrategy, TuneContext
    from mlfc.tuning.database import Database, JSONDatabase, Record
    from mlfc.tuning.measure import Job, Measurement
    from mlfc.tuning.pool import PopenPoolExecutor
    from mlfc.tuning.runner import BoardRunner, LocalRunner, Runner
    from mlfc.tuning.scheduler import GradientBased, RoundRobin, TaskScheduler
    from mlfc.tuning.search import GuidedSearch, ReplayTrace
    from mlfc.tuning.space import ScheduleFunction
    from mlfc.tuning.workload import Workload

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
    "builder": ("Builder", "LocalBuilder"),
    "cluster": ("ClusterRunner",),
    "context": ("SearchStrategy", "TuneContext"),
    "database": ("Database", "JSONDatabase", "Record"),
    "measure": ("Job", "Measurement"),
    "pool": ("PopenPoolExecutor",),
    "runner": ("BoardRunner", "LocalRunner", "Runner"),
    "scheduler": ("GradientBased", "RoundRobin", "TaskScheduler"),
    "search": ("GuidedSearch", "ReplayTrace"),
    "space": ("ScheduleFunction",),
    "workload": ("Workload",),
}
"""Each is imported on first use, so that compiling does not pay for the tuner."""


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            with fork_waits():
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
