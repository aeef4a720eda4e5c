"""Moved; this goes when its importers have followed."""

from dialogym.systems.system import replies_of  # noqa: F401
