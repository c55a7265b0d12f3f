"""Score an accuracy run against the round's reference, or against a baseline run."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from harness.accuracy.answers import AnsweredRun
from harness.accuracy.rouge import METRICS, RougeScores, score_pairs
from harness.base.errors import Fault, InputError
from harness.base.files import read_text, write_text
from harness.base.findings import Finding, has_errors
from harness.data.dataset import OFFICIAL_SHA256
from harness.logs.accuracy_log import Ids
from harness.rules.floors import (
    ACCURACY_FILE,
    JUDGED,
    JUDGED_ROUGE,
    Target,
    floor,
    format_accuracy_file,
    missed_floors,
    parse_accuracy_file,
)
from harness.rules.rounds import AccuracyReference, Round

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Margin:
    """One ROUGE score against its reference. `floors` and `margins` go by target."""

    value: float
    reference: float
    floors: dict[str, float]
    margins: dict[str, float]
    # Of the score, or against a baseline of the difference. None for a single row.
    interval_95: tuple[float, float] | None


@dataclass(frozen=True)
class Example:
    row: int
    rouge1: float
    answer: str
    reference: str
    baseline_rouge1: float | None = None
    baseline_answer: str | None = None


@dataclass(frozen=True)
class Comparison:
    """Counts of samples; better and worse go by rouge1."""

    figures: dict[str, float]
    identical: int
    better: int
    worse: int
    # Among answers that differ, the median number of tokens before they do.
    median_common_tokens: float | None


@dataclass(frozen=True)
class Score:
    # The keys of accuracy.txt.
    figures: dict[str, float]
    exact_sentences: bool
    target: Target
    reference: AccuracyReference
    margins: dict[str, Margin]
    worst: list[Example]
    baseline: Comparison | None
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return not has_errors(self.findings)


def score_run(
    run: AnsweredRun, rules: Round, target: Target, *, baseline: AnsweredRun | None = None, examples: int = 0
) -> Score:
    if baseline is not None:
        baseline.require_rows(run.dataset, run.rows)
    scores = score_pairs(run.answers, run.references)
    figures = _figures(run, scores)
    base = score_pairs(baseline.answers, baseline.references) if baseline else None
    # Each sample's score or, against a baseline, its gain.
    points = {name: 100 * (scores.f_measures[name] - (base.f_measures[name] if base else 0)) for name in JUDGED_ROUGE}
    findings = list(run.findings)
    reference, whose, comparison = rules.accuracy, "Llama-2-70B's reference", None
    if baseline is not None and base is not None:
        comparison = _compare(run, baseline, _figures(baseline, base), points["rouge1"])
        reference, whose = AccuracyReference(**{name: comparison.figures[name] for name in JUDGED}), "the baseline"
        findings += [finding for finding in baseline.findings if finding.severity == "error"]

    # A row that ran twice is no new evidence.
    distinct = np.unique(run.rows, return_index=True)[1]
    margins = {name: _margin(name, figures[name], reference, points[name][distinct]) for name in JUDGED_ROUGE}
    findings += missed_floors(figures, reference, target, source=run.log.parent, whose=whose)
    if baseline is None and any(finding.rule == "model" for finding in run.findings):
        message = "The floors are Llama-2-70B's, and this is another model. To audit it, score it against a --baseline."
        findings.append(Finding.info("other-model", message))
    if len(distinct) < rules.sample_count:
        findings.append(_subset_finding(len(distinct), rules, margins["rouge1"], target))
    if run.record is None and run.dataset.source_sha256 != OFFICIAL_SHA256:
        findings.append(Finding.warning("dataset", f"{run.dataset.name} is not MLPerf's OpenORCA set."))
    if not scores.exact_sentences:
        message = (
            "rougeLsum and gen_len are approximate, since NLTK's sentence data is not installed. Neither is judged. "
            "For the official figures: pip install nltk && python -m nltk.downloader punkt_tab"
        )
        findings.append(Finding.info("rougelsum-approximate", message))
    worst = [
        Example(
            run.rows[index],
            round(100 * float(scores.f_measures["rouge1"][index]), 2),
            run.answers[index],
            run.references[index],
            round(100 * float(base.f_measures["rouge1"][index]), 2) if base else None,
            baseline.answers[index] if baseline else None,
        )
        for index in distinct[np.argsort(points["rouge1"][distinct], kind="stable")[:examples]]
        if baseline is None or points["rouge1"][index] < 0
    ]
    return Score(figures, scores.exact_sentences, target, reference, margins, worst, comparison, findings)


def save_score(score: Score, run: AnsweredRun, out: Path | None) -> tuple[Path | None, list[Finding]]:
    """Write accuracy.txt into `out`, or beside the log. An earlier file is kept, unless it is our own."""
    path = (out.expanduser() if out else run.log.parent) / ACCURACY_FILE
    if path.exists() and (out is not None or run.record is None):
        if parse_accuracy_file(read_text(path)).figures == score.figures:
            return path, []
        message = f"{path} holds other figures and was left as it is. Give another --out for a new one."
        return None, [Finding.warning("not-written", message)]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to the folder {path.parent}: {error.strerror}. Choose another --out.") from None
    try:
        write_text(path, format_accuracy_file(score.figures))
    except Fault as error:
        raise Fault(f"{error} Give --out a folder that can be written.") from None
    return path, []


def _figures(run: AnsweredRun, scores: RougeScores) -> dict[str, float]:
    tokens = sum(ids.size for ids in run.ids)
    return {
        **{name: scores.mean(name) for name in METRICS},
        "gen_len": scores.answer_characters,
        "gen_num": len(run.ids),
        "gen_tok_len": tokens,
        "tokens_per_sample": round(tokens / len(run.ids), 1),
    }


def _margin(metric: str, value: float, reference: AccuracyReference, points: NDArray[np.float64]) -> Margin:
    from scipy.special import stdtrit

    floors = {target: floor(reference, metric, target) for target in get_args(Target)}
    interval = None
    if points.size > 1:
        mean = float(points.mean())
        half = float(stdtrit(points.size - 1, (1 + _CONFIDENCE) / 2) * points.std(ddof=1)) / math.sqrt(points.size)
        interval = (round(mean - half, 4), round(mean + half, 4))
    margins = {target: round(value - least, 7) for target, least in floors.items()}
    return Margin(value, getattr(reference, metric), floors, margins, interval)


def _subset_finding(rows: int, rules: Round, rouge1: Margin, target: Target) -> Finding:
    allowance = rouge1.reference - rouge1.floors[target]
    half = (rouge1.interval_95[1] - rouge1.interval_95[0]) / 2 if rouge1.interval_95 else math.inf
    spread = f"to ±{half:.3f} (95% confidence)" if rouge1.interval_95 else "with no known error"
    message = (
        f"{rows:,} row(s) give rouge1 {spread}, and the {target}% floor lies {allowance:.3f} below the reference. "
        f"A subset cannot settle {'such a margin' if half > allowance else 'it'}: "
        f"the verdict that counts needs all {rules.sample_count:,} rows."
    )
    return Finding.warning("subset", message)


def _compare(
    run: AnsweredRun, baseline: AnsweredRun, figures: dict[str, float], gains: NDArray[np.float64]
) -> Comparison:
    common = [
        _common_tokens(ours, theirs)
        for ours, theirs in zip(run.ids, baseline.ids, strict=True)
        if not np.array_equal(ours, theirs)
    ]
    return Comparison(
        figures,
        identical=len(run.ids) - len(common),
        better=int((gains > 0).sum()),
        worse=int((gains < 0).sum()),
        median_common_tokens=float(np.median(common)) if common else None,
    )


def _common_tokens(ours: Ids, theirs: Ids) -> int:
    length = min(ours.size, theirs.size)
    differing = np.flatnonzero(ours[:length] != theirs[:length])
    return int(differing[0]) if differing.size else length
