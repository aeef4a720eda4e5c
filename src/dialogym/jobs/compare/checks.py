"""Moved; this goes when its importers have followed."""

from dialogym.systems.plan import vet_stored  # noqa: F401
