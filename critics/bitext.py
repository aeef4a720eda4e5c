"""Moved; this goes when its importers have followed."""

from dialogym.models.response_weight import train_response_weight  # noqa: F401
