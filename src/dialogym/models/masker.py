"""Moved; this goes when its importers have followed."""

from dialogym.models.cascade import Masker, skeleton_loss  # noqa: F401
