"""The accuracy floors, and accuracy.txt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from harness.base.findings import Finding
from harness.rules.rounds import AccuracyReference

ACCURACY_FILE = "accuracy.txt"
JUDGED_ROUGE = ("rouge1", "rouge2", "rougeL")
JUDGED = (*JUDGED_ROUGE, "tokens_per_sample")

# The percentage of the reference's ROUGE that a result must keep.
Target = Literal["99", "99.9"]
_LENGTH_BAND = (0.9, 1.1)
# As strict as the official checker, so that a file which it would not understand is not understood here.
_FIGURE = re.compile(r"'(rouge\w+)':\s+'?(\d+(?:\.\d+)?)|'(gen_\w+|tokens_per_sample)':\s(\d+(?:\.\d+)?)", re.ASCII)
_HASH = re.compile(r"^hash=(\w+)$", re.MULTILINE)


@dataclass(frozen=True)
class AccuracyFile:
    figures: dict[str, float]
    hashes: list[str]


def floor(reference: AccuracyReference, metric: str, target: Target) -> float:
    return round(float(getattr(reference, metric)) * float(target) / 100, 9)


def length_band(reference: AccuracyReference) -> tuple[float, float]:
    low, high = (round(reference.tokens_per_sample * share, 9) for share in _LENGTH_BAND)
    return low, high


def missed_floors(
    figures: Mapping[str, float], reference: AccuracyReference, target: Target, *, source: object, whose: str
) -> list[Finding]:
    """Bounds are inclusive, and apply to the figures as printed. `whose` names the reference."""
    findings = []
    for metric in JUDGED_ROUGE:
        least = floor(reference, metric, target)
        if figures[metric] < least:
            message = (
                f"{source}: {metric} is {figures[metric]}, which misses {target}% of {whose} ({least:.4f}) "
                f"by {least - figures[metric]:.4f}. Check the checkpoint's quantization and KV cache scales."
            )
            findings.append(Finding.error("accuracy-floor", message))
    low, high = length_band(reference)
    tokens = figures["tokens_per_sample"]
    if not low <= tokens <= high:
        message = (
            f"{source}: answers average {tokens} tokens, {max(low - tokens, tokens - high):.1f} outside {low:g} to "
            f"{high:g}, which is 90% to 110% of {whose}. Check the output cap and the EOS id."
        )
        findings.append(Finding.error("answer-length", message))
    return findings


def format_accuracy_file(figures: Mapping[str, float], log_sha256: str | None = None) -> str:
    """`figures` must be Python's own numbers: the checker cannot read `np.float64(44.5)`."""
    return f"\nResults\n\n{dict(figures)}\n" + (f"hash={log_sha256}\n" if log_sha256 else "")


def parse_accuracy_file(text: str) -> AccuracyFile:
    figures = {match[1] or match[3]: float(match[2] or match[4]) for match in _FIGURE.finditer(text)}
    return AccuracyFile(figures, _HASH.findall(text))
