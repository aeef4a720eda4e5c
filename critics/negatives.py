"""Moved; this goes when its importers have followed."""

from dialogym.critics.training import Negatives  # noqa: F401
