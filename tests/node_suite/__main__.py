"""Runs ONNX's node cases: `python -m tests.node_suite [--target T] [PATTERN...]`."""

import argparse
import multiprocessing
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.node_suite.cases import CRASH, PASS, WRONG, Outcome, case_names, run_case
from tests.node_suite.expected import TARGETS, record, verdict


def outcomes(names, target):
    """From a process of their own, which a case may kill."""
    pending = list(reversed(names))
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
            try:
                while pending:
                    name = pending.pop()
                    yield name, worker.submit(run_case, name, target).result()
            except BrokenProcessPool:
                yield name, Outcome(CRASH, "the process died")


def main():
    parser = argparse.ArgumentParser("python -m tests.node_suite", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions that pick cases by name")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("-q", "--quiet", action="store_true", help="leave out the cases that pass")
    parser.add_argument("--update", action="store_true", help="record the outcomes, and the docs")
    args = parser.parse_args()
    if args.update and args.target not in TARGETS:
        parser.error(f"outcomes are recorded only for {', '.join(TARGETS)}")
    names = [name for name in case_names() if re.search("|".join(args.patterns), name)]
    verdicts = {}
    for name, outcome in outcomes(names, args.target):
        verdicts[name] = verdict(name, outcome)
        if outcome.status != PASS or not args.quiet:
            detail = f" ({outcome.detail})" if outcome.detail else ""
            print(f"{verdicts[name]:12}{name}{detail}", flush=True)
    if args.update:
        record(args.target, verdicts)
    counts = Counter(verdicts.values())
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()) or "no cases")
    return 1 if counts[WRONG] or counts[CRASH] or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
