"""Benchmarks and soak tests. Run them with `python -m` from the repository root."""

import sys
from pathlib import Path

# They share the test suite's helpers, which start servers, monitors and commands.
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
