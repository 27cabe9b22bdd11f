"""Cuts long suites down to seeded samples, unless MLFC_TEST_FULL=1 asks for all of them."""

import os
import random

FULL = os.environ.get("MLFC_TEST_FULL") == "1"
SEED = os.environ.get("MLFC_TEST_SEED") or 0
"""For samples that move from commit to commit. The Makefile sets it, and shows it."""


def seeds(quick, full):
    """Seeds for a random test. The quick ones come first in the full run too."""
    return range(full if FULL else quick)


def sample(items, quick, seed=0):
    """`quick` of the items, in their order. A seed gives the same ones in every run and worker."""
    items = list(items)
    if FULL or len(items) <= quick:
        return items
    return [items[i] for i in sorted(random.Random(seed).sample(range(len(items)), quick))]


def keep_samples(items, group):
    """Drops tests from pytest's list. `group` gives a test's key and that key's count, or None."""
    groups = {}
    for item in items:
        if key := group(item):
            groups.setdefault(key, []).append(item)
    kept = (sample(tests, count, SEED) for (_, count), tests in groups.items())
    dropped = set().union(*groups.values()).difference(*kept)
    items[:] = [x for x in items if x not in dropped]
