"""The settings of one LoadGen test, in real time and with nothing left to LoadGen's defaults."""

import math

import msgspec

from harness.base.errors import InputError
from harness.config.settings import MAX_QPS, MAX_SAMPLES, Settings
from harness.rules.benchmarks import Rules
from harness.rules.rounds import LatencyLimits, Mode

# LoadGen's own margin on the size of an Offline query, and its floor on Server queries.
_OFFLINE_SLACK = 1.1
_SERVER_MIN_QUERIES = 100

TEST06_SAMPLES = 100
TEST06_AUDIT_CONFIG = f"""\
*.*.mode = 2
*.*.accuracy_log_rng_seed = 720381539243781796
*.*.accuracy_log_sampling_target = {TEST06_SAMPLES}
*.*.min_query_count = {TEST06_SAMPLES}
*.*.min_duration = 0
*.*.sample_concatenate_permutation = 0
"""


class LoadgenSpec(msgspec.Struct, frozen=True, kw_only=True):
    offline: bool
    mode: Mode
    # None until the warm-up has measured one.
    target_qps: float | None
    min_duration_ms: int
    min_query_count: int
    qsl_size: int
    ttft_limit_ms: float | None
    tpot_limit_ms: float | None
    equal_issue: bool
    coalesce_queries: bool
    seeds: dict[str, int]

    @property
    def sample_count(self) -> int:
        """Exact but for Server's random arrivals near a whole copy; without a rate, the least possible."""
        if self.mode != "performance":
            return self.qsl_size if self.mode == "accuracy" else TEST06_SAMPLES
        by_time = (self.target_qps or 0) * self.min_duration_ms / 1e3
        count = max(self.min_query_count, int(_OFFLINE_SLACK * by_time) if self.offline else math.ceil(by_time))
        return math.ceil(count / self.qsl_size) * self.qsl_size if self.equal_issue else count


def limits_in_force(settings: Settings, rules: Rules) -> LatencyLimits | None:
    official = rules.limits_for(settings.scenario)
    return official and LatencyLimits(
        ttft_ms=settings.loadgen.ttft_limit_ms or official.ttft_ms,
        tpot_ms=settings.loadgen.tpot_limit_ms or official.tpot_ms,
    )


def build_spec(
    settings: Settings, rules: Rules, mode: Mode, qsl_size: int, qps: float | None, time_scale: float
) -> LoadgenSpec:
    """`time_scale` is how much faster than life a simulated engine runs."""
    overrides, offline = settings.loadgen, settings.scenario == "offline"
    if settings.samples is not None:
        min_duration_ms, min_query_count = 0, qsl_size
    else:
        # A small dataset is run once over. By the rules it would repeat for ten minutes, to no purpose.
        small = qsl_size < rules.benchmark.sample_count
        usual_duration_ms = 0 if small else rules.round.min_duration_ms
        usual_count = min(qsl_size, rules.benchmark.sample_count if offline or small else _SERVER_MIN_QUERIES)
        min_duration_ms = usual_duration_ms if overrides.min_duration_ms is None else overrides.min_duration_ms
        min_query_count = overrides.min_query_count or usual_count
    limits = limits_in_force(settings, rules)
    spec = LoadgenSpec(
        offline=offline,
        mode=mode,
        target_qps=qps and qps * time_scale,
        min_duration_ms=round(min_duration_ms / time_scale),
        min_query_count=min_query_count,
        qsl_size=qsl_size,
        ttft_limit_ms=limits.ttft_ms / time_scale if limits else None,
        tpot_limit_ms=limits.tpot_ms / time_scale if limits else None,
        equal_issue=overrides.equal_issue,
        coalesce_queries=overrides.coalesce_queries,
        seeds=rules.round.seeds.model_dump(),
    )
    if spec.sample_count > MAX_SAMPLES:
        raise InputError(
            f"At {qps or 0:,g} queries/s for {min_duration_ms / 1e3:,g} s, LoadGen would prepare "
            f"{spec.sample_count:,} samples; the limit is {MAX_SAMPLES:,}. Lower --qps, or use --samples N."
        )
    if not offline and (spec.target_qps or 0) > MAX_QPS:
        raise InputError(f"LoadGen would have to issue {spec.target_qps:,g} queries/s; the limit is {MAX_QPS:,}.")
    return spec
