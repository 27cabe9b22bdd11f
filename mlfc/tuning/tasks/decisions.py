"""Keeps the decisions of graph passes as tuning records."""

from mlfc.relay_ir.decisions import Decided, Decision
from mlfc.target import Target
from mlfc.tuning.tasks.database import Database, Key, Record
from mlfc.tuning.tasks.keys import target_key

FAMILY = "decision"
_CHOICE = "option"


def decision_record(decision: Decision, option: int, target: Target, threads: int) -> Record:
    """A verdict. No kernel has such a key, so an earlier release counts it as unused."""
    name = " ".join(map(str, (decision.kind, *decision.sizes)))
    key = Key(name, target_key(target), threads)
    return Record(*key, FAMILY, decision.sizes, decision.kind, {_CHOICE: option}, [], verdict=True)


def recorded_decisions(database: Database | None, target: Target, threads: int) -> Decided:
    """The latest verdicts for that target and thread count, where they overrule the estimate."""
    records = sorted(database.records() if database else (), key=lambda x: x.time)
    wanted = FAMILY, target_key(target), threads
    latest = {x.key: x for x in records if (x.family, x.target, x.threads) == wanted}
    return {
        Decision(x.sketch, tuple(x.sizes)): x.choices[_CHOICE]
        for x in latest.values()
        if x.sketch and _CHOICE in x.choices and not x.default
    }
