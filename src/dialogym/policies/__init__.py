"""Whatever answers a dialogue with text: agents, partners and judges."""

from collections.abc import Callable
from typing import Any

RUN_OPENERS: list[Callable[[str | None, str], Any]] = []
"""From a run's folder and a device to its agent. A run may hold any kind, so the package's root supplies this."""
