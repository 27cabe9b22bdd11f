"""What every estimate assumes of a core's caches."""

FAR_BYTES_PER_CYCLE = 10
"""Between the core's own caches and whatever lies beyond them."""


def missed(footprint: float, room: float) -> float:
    """The share of a footprint that has left the cache when it is used again."""
    return min(1.0, max(0.0, 2 * (footprint / room - 0.75)))
