"""Targets: what to compile for, and whether this machine can run the result.

Only `parse_target` is public.
"""

from mlfc.support.cores import available_cores, thread_count
from mlfc.target.host import missing_features, runs_here
from mlfc.target.parse import parse_target, shared_by
from mlfc.target.target import Cores, Goal, Gpu, Machine, Target

__all__ = [
    "Cores",
    "Goal",
    "Gpu",
    "Machine",
    "Target",
    "available_cores",
    "missing_features",
    "parse_target",
    "runs_here",
    "shared_by",
    "thread_count",
]
