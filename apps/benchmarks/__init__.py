"""Measures mlfc. Neither peer may report its use, so that is settled before either is imported."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# OpenVINO falls back on a stub where this import fails.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
