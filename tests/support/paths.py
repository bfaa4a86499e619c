"""Folders of the checkout."""

from pathlib import Path

SUPPORT = Path(__file__).parent
FIXTURES = SUPPORT.parent / "fixtures"
VECTORS = SUPPORT.parent / "vectors"
ROOT = SUPPORT.parents[1]
