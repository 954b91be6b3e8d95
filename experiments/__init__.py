"""Launch, compare and play variants of the scripts: docs/experiments.md is the manual."""

from experiments.scripts import build_on
from experiments.table import load

__all__ = ["build_on", "load"]
