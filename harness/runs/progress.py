"""A test's progress: its samples, its recent rate and how many are over a limit."""

from collections import deque

from rich.console import Console

from harness.base.console import format_duration
from harness.base.progress import ProgressView
from harness.loadgen.messages import Progress
from harness.loadgen.spec import LoadgenSpec
from harness.rules.early_stopping import allowed_over_limit

_RATE_WINDOW_S = 30
_STEADY_BATCH = 0.5


class RunView(ProgressView):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        # None once the user has been told that the test will fail, or where no limit applies.
        self._allowed_over_limit: int | None = None
        self._token_totals: deque[tuple[float, int]] = deque()
        self._peak_running = 0

    def test_starting(self, spec: LoadgenSpec, qps: float, expected_samples_per_s: float) -> None:
        self.console.print(describe_length(spec, qps, expected_samples_per_s))
        self.forget_rate()
        self._allowed_over_limit = None
        if not spec.offline and spec.mode == "performance":
            by_early_stopping = allowed_over_limit(spec.sample_count) if spec.min_duration_ms else None
            self._allowed_over_limit = spec.sample_count // 100 if by_early_stopping is None else by_early_stopping

    def test_progress(self, progress: Progress, spec: LoadgenSpec, time_scale: float) -> None:
        total = max(spec.sample_count, progress.issued)
        detail = f", {progress.completed:,} of {total:,} samples ({progress.completed / total:.0%})"
        if (tokens_per_s := self._recent_tokens_per_s(progress)) is not None:
            detail += f", lately {tokens_per_s / time_scale:,.0f} tokens/s"
        if not spec.offline:
            detail += (
                f", {progress.issued - progress.completed:,} in flight, over the limit: "
                f"TTFT {progress.ttft_over_limit:,}, TPOT {progress.tpot_over_limit:,}"
            )
        self.tick(detail)
        over = max(progress.ttft_over_limit, progress.tpot_over_limit)
        if self._allowed_over_limit is not None and over > self._allowed_over_limit:
            self.console.print(
                f"This test can no longer pass: {over:,} queries are over a limit, and "
                f"{self._allowed_over_limit:,} may be. Ctrl-C ends it."
            )
            self._allowed_over_limit = None

    def forget_rate(self) -> None:
        self._token_totals.clear()
        self._peak_running = 0

    def _recent_tokens_per_s(self, progress: Progress) -> float | None:
        """Tokens count when their answer ends, so a rate misleads until a batch has ended, and as the last drains."""
        totals, running = self._token_totals, sum(progress.outstanding)
        self._peak_running = max(self._peak_running, running)
        totals.append((progress.elapsed_s, progress.output_tokens))
        while progress.elapsed_s - totals[0][0] > _RATE_WINDOW_S:
            totals.popleft()
        span_s = progress.elapsed_s - totals[0][0]
        if span_s <= 0 or not progress.completed >= running > _STEADY_BATCH * self._peak_running:
            return None
        return (progress.output_tokens - totals[0][1]) / span_s


def describe_length(spec: LoadgenSpec, qps: float, expected_samples_per_s: float) -> str:
    duration = format_duration(spec.sample_count / expected_samples_per_s)
    return f"{spec.sample_count:,} samples at a target of {qps:,g} queries/s: about {duration}."
