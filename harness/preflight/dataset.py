"""Whether a dataset is MLPerf's, and whether its token ids suit the model."""

from harness.base.findings import Finding
from harness.data.checkpoint import Checkpoint
from harness.data.dataset import CALIBRATION_SHA256, OFFICIAL_SHA256, Dataset

# MLPerf's prompts start with two BOS and end with a bare space, which encoding their text again does not give.
_PROMPT_START, _PROMPT_END = (1, 1), 29871


def describe_dataset(dataset: Dataset) -> Finding:
    name = f"{dataset.name} ({dataset.rows:,} rows)"
    if dataset.source_sha256 == OFFICIAL_SHA256:
        return Finding.info("dataset", f"{name} has the SHA-256 of MLPerf's OpenORCA set.")
    if dataset.source_sha256 == CALIBRATION_SHA256:
        return Finding.info("dataset", f"{name} is MLPerf's calibration set: for `tokenrig quantize`, and for trials.")
    return Finding.info("dataset", f"{name} has SHA-256 {dataset.source_sha256}; MLPerf's set has {OFFICIAL_SHA256}.")


def check_tokenizer(dataset: Dataset, checkpoint: Checkpoint) -> list[Finding]:
    """Only Llama 2 is given a dataset's stored ids; `prompts_for` encodes the text for any other model."""
    if not checkpoint.has_llama2_tokenizer:
        return []
    findings = []
    if not any((checkpoint.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model")):
        message = (
            f"{checkpoint.folder} has no tokenizer.json or tokenizer.model, so the stored ids cannot be checked "
            "against it and an accuracy run cannot be scored. Copy it from the source model."
        )
        findings.append(Finding.warning("tokenizer", message))
    if (rows := dataset.llama2_ids) is not None:
        starts, ends = rows.offsets[:-1], rows.offsets[1:] - 1
        seconds = (starts + 1).clip(max=ends)
        intact = (rows.ids[starts] == _PROMPT_START[0]) & (rows.ids[seconds] == _PROMPT_START[1])
        intact &= rows.ids[ends] == _PROMPT_END
        if not intact.all():
            message = (
                f"{int((~intact).sum()):,} prompts in {dataset.name}, the first in row {int(intact.argmin())}, do not "
                f"start with ids 1, 1 and end with {_PROMPT_END} as MLPerf's do, so answers will differ from the "
                "reference's. `tokenrig data` fetches the original ids."
            )
            findings.append(Finding.warning("tokenizer", message))
    return findings
