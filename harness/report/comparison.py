"""Several tests side by side: their figures, their scaling, the settings in which they differ, and all that as CSV."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from harness.report.published import known_gpu
from harness.report.subject import Subject
from harness.rules.floors import JUDGED
from harness.runs.diagnosis import RULE_PREFIX

# A spreadsheet would run a cell that begins with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


def summary_rows(subjects: Sequence[Subject]) -> list[dict[str, Any]]:
    rows = []
    for subject in subjects:
        check, seen = subject.check, subject.observations.telemetry
        base = _scaling_base(subject, subjects)
        first = next(
            (other for other in subjects if other.check.scenario == check.scenario and other.tokens_per_second), None
        )
        bottlenecks = (finding.rule for finding in subject.bottlenecks)
        rows.append(
            {
                "run": subject.letter,
                "folder": str(subject.folder),
                "system": subject.system,
                "scenario": check.scenario,
                "mode": check.mode,
                "kind": subject.kind,
                "round": check.round,
                "verdict": subject.verdict,
                "submittable": check.submittable,
                "gpu": subject.gpu,
                "chips": subject.chips,
                **asdict(check.figures),
                "tokens_per_second": subject.tokens_per_second,
                "tokens_per_second_per_chip": subject.per_chip,
                "compared_with": first.letter if first and first is not subject and subject.tokens_per_second else None,
                "speedup": _ratio(subject.tokens_per_second, first.tokens_per_second if first else None),
                "scaled_from": base and base.letter,
                "scaling_efficiency": _ratio(subject.per_chip, base.per_chip if base else None),
                "power_w": seen.power_w,
                "tokens_per_joule": seen.tokens_per_joule,
                "bottleneck": next(bottlenecks, "").removeprefix(RULE_PREFIX) or None,
                **{metric: subject.accuracy.get(metric) for metric in JUDGED},
            }
        )
    return rows


def differing_settings(subjects: Sequence[Subject]) -> dict[str, list[Any]]:
    keys = sorted({key for subject in subjects for key in subject.settings})
    columns = {key: [subject.settings.get(key) for subject in subjects] for key in keys}
    return {key: values for key, values in columns.items() if any(value != values[0] for value in values)}


def by_value(subjects: Sequence[Subject], values: Sequence[Any]) -> dict[str, list[str]]:
    letters: dict[str, list[str]] = {}
    for subject, value in zip(subjects, values, strict=True):
        letters.setdefault("not set" if value is None else as_text(value), []).append(subject.letter)
    return letters


def to_csv(subjects: Sequence[Subject]) -> str:
    rows, settings = summary_rows(subjects), differing_settings(subjects)
    text = io.StringIO()
    # With every text in quotes, none spills into a cell of its own where the separator is a semicolon.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*rows[0], *(f"setting:{key}" for key in settings)])
    for index, row in enumerate(rows):
        writer.writerow(map(_cell, [*row.values(), *(values[index] for values in settings.values())]))
    return text.getvalue()


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(value: Any) -> str | float:
    if value is None or type(value) is int:
        return "" if value is None else value
    if isinstance(value, float):
        return float(f"{value:.7g}")
    text = as_text(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n")) else text


def _ratio(value: float | None, base: float | None) -> float | None:
    return value / base if value and base else None


def _scaling_base(subject: Subject, subjects: Sequence[Subject]) -> Subject | None:
    """The first passing test of the same work on the fewest of the same chips, if that is fewer than the subject's."""

    def work(test: Subject) -> tuple[object, ...]:
        names = ("model", "dataset", "engine.name", "rehearsal.layers", "framework", "versions.vllm")
        return (test.check.scenario, test.kind, known_gpu(test.gpu) or test.gpu, *map(test.settings.get, names))

    smaller = [
        other
        for other in subjects
        if other.per_chip
        and other.check.passed
        and (other.chips or 0) < (subject.chips or 0)
        and work(other) == work(subject)
    ]
    return min(smaller, key=lambda other: other.chips or 0, default=None) if subject.per_chip else None
