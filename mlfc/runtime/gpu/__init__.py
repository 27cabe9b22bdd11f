"""Runs GPU modules through their drivers. `c` holds the same for C programs."""
