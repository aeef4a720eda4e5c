"""Moved; this goes when its importers have followed."""

from dialogym.models.network import BANNED, Responder, State  # noqa: F401
