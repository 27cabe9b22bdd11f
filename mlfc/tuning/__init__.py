"""Chooses each kernel's schedule: sketches offer candidates, and a cost model ranks them."""
