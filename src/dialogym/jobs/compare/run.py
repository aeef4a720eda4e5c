"""Moved; this goes when its importers have followed."""

from dialogym.jobs.compare import compare, open_system  # noqa: F401
