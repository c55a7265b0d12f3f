"""The texts of a submission, each made from what really ran and a file in `templates/`."""

import json
from typing import Any

import jinja2

from harness.base.text import markdown, printable
from harness.runs.summary import UNVERIFIED

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("harness.submission"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"markdown": markdown, "json": json.dumps}


def render(name: str, **values: Any) -> str:
    return printable(_TEMPLATES.get_template(f"{name}.j2").render(UNVERIFIED=UNVERIFIED, **values))
