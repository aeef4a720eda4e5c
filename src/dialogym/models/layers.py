"""Moved; this goes when its importers have followed."""

from dialogym.models.network import BiEncoder, masked_softmax, recur  # noqa: F401
