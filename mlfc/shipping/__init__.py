"""Makes shared libraries and wheels of a compiled module."""
