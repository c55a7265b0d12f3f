"""How far a test was from each thing that it is judged on."""

from dataclasses import dataclass

from harness.report.result import Result
from harness.rules.early_stopping import MIN_QUERIES, allowed_over_limit


@dataclass(frozen=True)
class Card:
    label: str
    value: str
    unit: str
    detail: str
    # None for a figure that is not judged.
    holds: bool | None = None
    # How much of its limit it uses, for a gauge.
    used: float | None = None


@dataclass(frozen=True)
class AccuracyRow:
    metric: str
    value: float
    reference: float
    # By the column's label, for each of the benchmark's targets: the bound, the margin, and whether it holds.
    targets: dict[str, tuple[str, float, bool]]
    is_length: bool = False


def cards(result: Result) -> list[Card]:
    found = [_search_card(result)] if result.search else []
    if sweep := result.sweep:
        rate, detail = f"{sweep.best.qps:,g}" if sweep.best else "none", f"of {len(sweep.points)} rates"
        found.append(
            Card(
                "Best rate",
                rate,
                "queries/s",
                f"{detail}; the other cards are about {'it' if sweep.best else 'the lowest'}",
            )
        )
    if result.check.mode == "performance":
        found += _throughput(result) + _latencies(result) + _early_stopping(result) + _length(result)
    if result.rules and (rows := [row for row in accuracy_rows(result) if not row.is_length]):
        nearest = min(rows, key=lambda row: row.value / row.reference)
        *_, (_, margin, holds) = nearest.targets.values()
        target = result.rules.benchmark.targets[-1]
        detail = f"{abs(margin):.4f} {'above' if holds else 'BELOW'} the {target}% floor" + ", the closest" * (
            len(rows) > 1
        )
        found.append(Card("Accuracy", f"{nearest.value:.4f}", nearest.metric, detail, holds))
    seen = result.observations.telemetry
    if seen.tokens_per_joule and seen.power_w:
        detail = f"at {seen.power_w:,.0f} W; GPU sensors, not MLPerf Power"
        found.append(Card("Efficiency", f"{seen.tokens_per_joule:,.2f}", "tokens/J", detail))
    return found


def accuracy_rows(result: Result) -> list[AccuracyRow]:
    if result.rules is None:
        return []
    benchmark, figures, rows = result.rules.benchmark, result.accuracy, []
    labels = {target: f"Margin at {target}%" for target in benchmark.targets}
    for metric, reference in benchmark.accuracy.scores.items():
        if (value := figures.get(metric)) is not None:
            floors = {label: benchmark.accuracy.floor(metric, target) for target, label in labels.items()}
            targets = {name: (f"floor {least:.4f}", value - least, value >= least) for name, least in floors.items()}
            rows.append(AccuracyRow(metric, value, reference, targets))
    length = benchmark.accuracy.length
    if length.reference and (size := figures.get(length.metric)) is not None:
        low, high = length.band
        band = (f"{low:,.1f} to {high:,.1f}", min(size - low, high - size), low <= size <= high)
        name = {"tokens_per_sample": "tokens a sample", "gen_len": "characters in all"}[length.metric]
        rows.append(AccuracyRow(name, size, length.reference, dict.fromkeys(labels.values(), band), is_length=True))
    return rows


def _search_card(result: Result) -> Card:
    search = result.search
    assert search is not None
    if search.qps is None:
        detail = "no rate passed" if search.status == "finished" else "the search did not finish"
        return Card("Best rate", "none", "", detail, False)
    proof = "passed at full length" if search.confirmed else "not confirmed at full length"
    return Card("Best rate", f"{search.qps:,g}", "queries/s", f"{proof}; {len(search.probes)} probes")


def _throughput(result: Result) -> list[Card]:
    figures = result.check.figures
    if figures.tokens_per_second is None:
        return []
    detail = f"{figures.samples_per_second or 0:,.2f} samples/s"
    if result.check.limits and figures.target_qps:
        detail += f" at a target of {figures.target_qps:,g}"
    return [Card("Score", f"{figures.tokens_per_second:,.1f}", "tokens/s", detail)]


def _latencies(result: Result) -> list[Card]:
    figures, limits = result.check.figures, result.check.limits
    if limits is None:
        return []
    whose = "the" if result.rules and limits in result.rules.benchmark.limits.values() else "its own"
    return [
        Card(
            f"{name} p99" + " of all samples" * bool(result.search),
            f"{p99_ms:,.1f}",
            "ms",
            f"{abs(limit_ms - p99_ms):,.1f} ms {'under' if p99_ms < limit_ms else 'OVER'} "
            f"{whose} {limit_ms:,g} ms limit",
            p99_ms < limit_ms,
            p99_ms / limit_ms,
        )
        for name, p99_ms, limit_ms in [
            ("TTFT", figures.ttft_p99_ms, limits.ttft_ms),
            ("TPOT", figures.tpot_p99_ms, limits.tpot_ms),
        ]
        if p99_ms is not None and limit_ms > 0
    ]


def _early_stopping(result: Result) -> list[Card]:
    """Its verdict is LoadGen's. The counts are by the harness's own clock, and may differ by a sample or two."""
    check, samples = result.check, result.samples
    if check.limits is None or not check.figures.sample_count or check.figures.ttft_p99_ms is None:
        return []
    if (allowed := allowed_over_limit(check.figures.sample_count)) is None:
        return [Card("Early stopping", "not judged", "", f"it needs {MIN_QUERIES} samples or more")]
    holds = not any(finding.rule in ("early-stopping", "ttft-limit", "tpot-limit") for finding in check.findings)
    if samples is None:
        detail = f"{allowed:,} of {check.figures.sample_count:,} are allowed over a limit"
        return [Card("Early stopping", "met" if holds else "not met", "", detail, holds)]
    over = max(int((samples[name] > getattr(check.limits, name)).sum()) for name in ("ttft_ms", "tpot_ms"))
    detail = f"{allowed:,} of {len(samples):,} are allowed over a limit"
    return [Card("Early stopping", f"{over:,} over", "", detail, holds, over / max(allowed, 1))]


def _length(result: Result) -> list[Card]:
    figures = result.check.figures
    if not figures.duration_s or not figures.sample_count or result.rules is None:
        return []
    needed_s = result.rules.round.min_duration_ms / 1e3
    is_short = any(finding.rule == "min-duration" for finding in result.check.findings)
    detail = f"{figures.sample_count:,} samples; a full run needs {needed_s:g} s"
    return [Card("Length", f"{figures.duration_s:,.1f}", "s", detail, False if is_short else None)]
