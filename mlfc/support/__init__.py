"""Files, arrays, limits and wording, which any folder but `tir` may use."""

import time

IMPORTED_AT = time.time()
"""When this process began to read mlfc's files."""
