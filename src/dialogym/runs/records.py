"""Moved; this goes when its importers have followed."""

import hashlib
import re


def file_stem(name: str) -> str:
    """Safe on any file system, and different for different names."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", name.lower())[:60]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


from dialogym.systems.records import ComparisonFolder  # noqa: E402, F401
