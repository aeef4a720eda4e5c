"""Moved; this goes when its importers have followed."""

from dialogym.models.cascade import DecoderState, Generator, attend  # noqa: F401
