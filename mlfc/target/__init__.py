"""Targets: what to compile for, and whether this machine can run the result.

Only `parse_target` is public.
"""

from mlfc.target.host import available_cores, missing_features, runs_here, thread_count
from mlfc.target.parse import parse_target
from mlfc.target.target import Goal, Gpu, Machine, Target

__all__ = [
    "Goal",
    "Gpu",
    "Machine",
    "Target",
    "available_cores",
    "missing_features",
    "parse_target",
    "runs_here",
    "thread_count",
]
