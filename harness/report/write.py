"""Render the page and its CSV, and put them where nothing is overwritten."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

import harness
from harness.base.console import format_duration
from harness.base.errors import InputError
from harness.base.files import write_text
from harness.base.text import printable
from harness.report import charts, comparison, margins
from harness.report.discovery import find_sources
from harness.report.published import standing_of
from harness.report.result import Result, load_result
from harness.runs.folder import claim_folder
from harness.runs.summary import UNVERIFIED
from harness.runs.telemetry import NOT_MLPERF_POWER


@dataclass(frozen=True)
class Written:
    page: Path
    csv: Path
    runs: list[dict[str, Any]]


def write_report(paths: Sequence[Path], out: Path | None) -> Written:
    sources = find_sources(paths)
    results = [load_result(source, letter) for source, letter in zip(sources, string.ascii_uppercase, strict=False)]
    texts = render(results), comparison.to_csv(results)
    page = _page_path(out)
    for path, text in zip((page, page.with_suffix(".csv")), texts, strict=True):
        write_text(path, printable(text))
    return Written(page, page.with_suffix(".csv"), comparison.summary_rows(results))


def render(results: Sequence[Result]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": _figure,
        "change": _change,
        "text": comparison.as_text,
        "duration": format_duration,
    }
    environment.globals |= {
        "charts": charts,
        "comparison": comparison,
        "margins": margins,
        "standing_of": standing_of,
        "UNVERIFIED": UNVERIFIED,
        "NOT_MLPERF_POWER": NOT_MLPERF_POWER,
        "version": harness.__version__,
    }
    return environment.get_template("page.html.j2").render(results=results)


def _figure(value: float | None, form: str = ",.0f") -> str:
    return "\N{EN DASH}" if value is None else format(value, form)


def _change(ratio: float | None) -> str:
    if ratio is not None and ratio >= 2:
        return f"{ratio:,.2f}\N{MULTIPLICATION SIGN}"
    return _figure(ratio and ratio - 1, "+.1%")


def _page_path(out: Path | None) -> Path:
    if out is None or out.suffix.lower() not in (".html", ".htm"):
        return claim_folder(out, "report") / "report.html"
    page = out.expanduser()
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to the folder {page.parent}: {error.strerror}. Choose another --out.") from None
    for path in (page, page.with_suffix(".csv")):
        if path.exists():
            raise InputError(f"{path} exists, and is never overwritten. Choose another --out.")
    return page
