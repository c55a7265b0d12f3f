"""`doctor`: everything that `prepare` checks, for every scenario, going on past each fault to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.base.errors import InputError, require
from harness.base.findings import Finding, has_errors
from harness.base.folders import format_bytes, free_bytes
from harness.config.layers import Choices, resolve
from harness.config.settings import Settings
from harness.data.checkpoint import Checkpoint, NotDownloaded, find_checkpoint
from harness.data.dataset import Dataset, read_dataset
from harness.engines.protocol import EngineSpec
from harness.engines.registry import engine_kind
from harness.preflight import checks, host
from harness.preflight.dataset import describe_dataset
from harness.preflight.hub import check_access
from harness.replicas.placement import assign_devices
from harness.runs.plan import gpus_per_replica, prepare


def examine(choices: Choices, out: Path) -> list[Finding]:
    """Settings that cannot be resolved are bad input; all else is a finding."""
    offline = resolve(choices, "offline")
    findings = _examine(offline)
    for scenario in offline.rules.benchmark.limits:
        raised = {finding.rule for finding in findings if finding.severity == "warning"}
        more = _examine(resolve(choices, scenario))
        findings += [finding for finding in more if finding.severity == "error" or finding.rule not in raised]
    findings += host.check_disk(out) or [Finding.info("disk", f"{format_bytes(free_bytes(out))} of disk is free.")]
    if not checks.uses_gpus(offline):
        findings += [Finding.info(finding.rule, finding.message) for finding in host.check_tuning()]
    gpus = [f"{gpu.name} ({format_bytes(gpu.free_bytes)} free)" for gpu in checks.gpus_for(offline)]
    findings.append(Finding.info("gpus", f"Visible GPUs: {', '.join(gpus) or 'none'}."))
    return list(dict.fromkeys(findings))


def _examine(settings: Settings) -> list[Finding]:
    findings: list[Finding] = []

    @contextmanager
    def part(rule: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            findings.extend(Finding.error(rule, line) for line in str(error).splitlines())

    engine, kind = settings.engine, engine_kind(settings.engine.name)
    dataset: Dataset | None = None
    checkpoint: Checkpoint | None = None
    if settings.dataset != "synthetic":
        with part("dataset"):
            dataset = read_dataset(settings.dataset)
            findings.append(describe_dataset(dataset))
    if kind.needs_checkpoint and settings.model and not settings.rehearsal:
        with part("model"):
            try:
                checkpoint = find_checkpoint(settings.model, download=False)
            except NotDownloaded:
                findings.append(check_access(settings.model))
    with part("model"):
        findings += checks.check_inputs(settings, checkpoint, dataset)
        if checkpoint and not has_errors(findings):
            findings.append(
                Finding.info("model", f"{checkpoint.folder} has all its shards, and all the scales it needs.")
            )
    if kind.requires:
        with part("engine"):
            require(*kind.requires, purpose=f"The {engine.name} engine")
    if kind.needs_checkpoint:
        with part("engine-option"):
            # Whether the context is long enough depends on the dataset, and is left to `prepare`.
            spec = EngineSpec(name=engine.name, model=None, options=engine.options, context_tokens=1)
            kind.import_module().effective_options(spec)
    if not has_errors(findings):
        with part("settings"):
            plan = prepare(settings, dry_run=True)
            findings += plan.bars + plan.inputs.notes
    with part("settings"):
        groups = assign_devices(settings.replicas.count, gpus_per_replica(engine.options), settings.replicas.devices)
        findings += checks.check_machine(settings, checkpoint, groups)
    return findings
