"""Moved; this goes when its importers have followed."""

from dialogym.systems.records import ComparisonFolder  # noqa: F401
