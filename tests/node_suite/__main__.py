"""Runs ONNX's node cases: `python -m tests.node_suite [--target T] [PATTERN...]`."""

import argparse
import multiprocessing
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.node_suite.cases import CRASH, PASS, WRONG, Outcome, case_names, run_case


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
    args = parser.parse_args()
    names = [name for name in case_names() if re.search("|".join(args.patterns), name)]
    counts = Counter()
    for name, (status, detail) in outcomes(names, args.target):
        counts[status] += 1
        if status != PASS or not args.quiet:
            print(f"{status:8}{name}" + (f" ({detail})" if detail else ""), flush=True)
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()) or "no cases")
    return 1 if counts[WRONG] or counts[CRASH] or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
