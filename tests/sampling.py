"""Cuts long suites down to seeded samples, unless MLFC_TEST_FULL=1 asks for all of them."""

import os
import random

FULL = os.environ.get("MLFC_TEST_FULL") == "1"


def seeds(quick, full):
    """Seeds for a random test. The quick ones come first in the full run too."""
    return range(full if FULL else quick)


def sample(items, quick):
    """`quick` of the items, in their order, and the same ones in every run and every worker."""
    items = list(items)
    if FULL or len(items) <= quick:
        return items
    return [items[i] for i in sorted(random.Random(0).sample(range(len(items)), quick))]
