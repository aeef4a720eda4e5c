"""Filling the templates of the pages, each of which is one file. Every text is escaped."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import jinja2

from dialogym.arguments import without_arguments
from dialogym.reports.terminal import one_line


def render(template: str, **values: Any) -> str:
    """`template` is a path within this folder."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_without_controls, trim_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["without_arguments"] = without_arguments
    environment.filters["sha256"] = lambda text: hashlib.sha256(text.encode()).digest()
    return environment.get_template(template).render(values)


def _without_controls(value: Any) -> Any:
    """What a template itself wrote is markup already. In any other text, only the line breaks stay."""
    return value if hasattr(value, "__html__") else "\n".join(map(one_line, str(value).split("\n")))
