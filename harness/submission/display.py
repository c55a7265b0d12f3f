"""A score, for a terminal."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from harness.base.console import print_findings
from harness.check.display import print_verdict
from harness.rules.floors import length_band
from harness.runs.summary import KIND_LABELS, UNVERIFIED

if TYPE_CHECKING:
    from harness.accuracy.scoring import Score

_EXCERPT_CHARACTERS = 300


def print_score(console: Console, score: "Score", kind: str | None, saved: Path | None) -> None:
    baseline, figures = score.baseline, score.figures
    against = "the baseline" if baseline else "Llama-2-70B's reference"
    label = f" ({KIND_LABELS[kind]})" if kind else ""
    print_verdict(console, score.passed, f"{score.target}% of {against}, on {figures['gen_num']:,} samples{label}")
    interval_heading = "95% interval" + (" of the difference" if baseline else "")
    console.print(
        f"  {'':<10}{'score':>9}{'reference':>11}{'to 99%':>10}{'to 99.9%':>10}   {interval_heading}", style="dim"
    )
    for name, margin in score.margins.items():
        interval = "{:.4f} to {:.4f}".format(*margin.interval_95) if margin.interval_95 else "unknown"
        margins = "".join(f"{value:>+10.4f}" for value in margin.margins.values())
        console.print(f"  {name:<10}{margin.value:>9.4f}{margin.reference:>11.4f}{margins}   {interval}")
    exactness = "" if score.exact_sentences else ", approximate"
    console.print(f"  {'rougeLsum':<10}{figures['rougeLsum']:>9.4f}   (not judged{exactness})")
    low, high = length_band(score.reference)
    console.print(f"  {figures['tokens_per_sample']} tokens a sample; {low:g} to {high:g} are allowed.")
    if baseline is not None:
        common = baseline.median_common_tokens
        parting = "" if common is None else f" The others part after a median of {common:g} tokens."
        console.print(
            f"  {baseline.identical:,} answers are identical.{parting} "
            f"By rouge1, {baseline.better:,} are better and {baseline.worse:,} worse."
        )
    console.print(f"  {UNVERIFIED}", style="dim")
    for example in score.worst:
        before = "" if example.baseline_rouge1 is None else f", down from {example.baseline_rouge1}"
        console.print(f"Row {example.row}: rouge1 {example.rouge1}{before}", style="bold")
        texts = {"answer": example.answer, "baseline": example.baseline_answer, "reference": example.reference}
        for name, text in texts.items():
            if text is not None:
                printable = "".join(character if character.isprintable() else " " for character in text)
                console.print(f"  {name:<10} {textwrap.shorten(printable, _EXCERPT_CHARACTERS, placeholder=' ...')}")
    print_findings(console, score.findings)
    if saved is not None:
        console.print(f"Written: {saved}")
