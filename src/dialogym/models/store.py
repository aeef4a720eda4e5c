"""Moved; this goes when its importers have followed."""

from dialogym.models.network import FORMAT_VERSION, Network  # noqa: F401
