"""Pins the present values: `python -m tests.pinned code`, or `keys`, or both."""

import sys

from tests.pinned import pins

for kind in sys.argv[1:] or sys.exit(__doc__):
    pins.update({"keys": pins.keys, "code": pins.code}[kind])
