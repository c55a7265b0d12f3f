"""An accuracy run's answers as text, beside their references."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from harness.base.errors import InputError
from harness.base.findings import Finding
from harness.data.checkpoint import Checkpoint, find_checkpoint
from harness.data.dataset import Dataset, read_dataset
from harness.data.lengths import openorca_lengths
from harness.data.prompts import LLAMA2_EOS_ID, LLAMA2_VOCAB_SIZE, load_tokenizer, synthetic_dataset
from harness.logs.accuracy_log import Ids, read_every_answer
from harness.logs.detail_log import ACCURACY_LOG, DETAIL_LOG, read_detail_log
from harness.logs.verdict import judge
from harness.runs.folder import SAMPLES_FILE, read_samples
from harness.runs.plan import RunPlan
from harness.runs.record import RUN_FILE, RunRecord, read_record

# ROUGE-L takes time by the product of two lengths. Real texts stay under 6,000.
MAX_TEXT_CHARACTERS = 100_000

_DECODE_BATCH = 2048
_WITHOUT_TEXT = ("simulated", "rehearsal")

Decoder = Callable[[Sequence[Ids]], list[str]]


@dataclass(frozen=True)
class Sources:
    """Where the tokenizer and the references are now. None is "where run.json says"."""

    model: str | None = None
    dataset: str | None = None


@dataclass(frozen=True, eq=False)
class AnsweredRun:
    """The lists run by QSL index. A run of another harness has no record."""

    log: Path
    record: RunRecord | None
    dataset: Dataset
    rows: list[int]
    ids: list[Ids]
    answers: list[str]
    references: list[str]
    # What is wrong with the run or worth knowing about it, whatever its score.
    findings: list[Finding]

    def require_rows(self, dataset: Dataset, rows: list[int]) -> None:
        """Refuse to be the baseline of a run on other rows."""
        if (dataset.content_sha256, rows) != (self.dataset.content_sha256, self.rows):
            raise InputError(
                f"The run has {len(rows):,} samples of {dataset.name}, and the baseline {len(self.rows):,} of "
                f"{self.dataset.name}. They must be the same rows: use one --dataset and --samples for both."
            )


def read_answered_run(path: Path, sources: Sources, *, own_model_first: bool = False) -> AnsweredRun:
    """`path` is a run's folder or its accuracy log. A baseline keeps its own tokenizer if that is still there."""
    log = path if path.is_file() else path / ACCURACY_LOG
    if not log.is_file():
        cause = f"has no {ACCURACY_LOG}" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}. Name the folder of an accuracy run.")
    record = read_record(log.parent) if (log.parent / RUN_FILE).exists() else None
    if record is not None and (record.mode, record.status) != ("accuracy", "finished"):
        raise InputError(
            f"{log.parent} is not a finished accuracy run: its mode is {record.mode} and its status {record.status}. "
            "Make one with `tokenrig run offline --mode accuracy`."
        )
    dataset = _dataset(record, sources.dataset)
    rows, findings = _own_rows(log.parent, record, dataset) if record else _foreign_rows(log.parent, dataset)
    ids = read_every_answer(log, len(rows))
    has_text = record is None or record.kind not in _WITHOUT_TEXT
    decode = _decoder(record, sources.model, own_model_first) if has_text else spell_ids
    if not has_text:
        message = "No trained model gave these answers. Their ids were scored as words, and the ROUGE means nothing."
        findings.append(Finding.warning("no-text", message))
    answers, references = decode(ids), _references(dataset, rows)
    if (longest := max(map(len, answers + references))) > MAX_TEXT_CHARACTERS:
        raise InputError(
            f"An answer in {log}, or its reference, has {longest:,} characters; the limit is {MAX_TEXT_CHARACTERS:,}."
        )
    return AnsweredRun(log, record, dataset, rows, ids, answers, references, findings)


def sources_for_scoring(plan: RunPlan) -> Sources:
    """Refuses, before it starts, a run that could not be scored."""
    checkpoint = plan.inputs.checkpoint
    sources = Sources(str(checkpoint.folder) if checkpoint else plan.settings.model, plan.settings.dataset)
    if plan.inputs.dataset is not None:
        _require_references(plan.inputs.dataset)
    if plan.kind not in _WITHOUT_TEXT:
        _decoder(None, sources.model, own_model_first=False)
    return sources


def _require_references(dataset: Dataset) -> None:
    if dataset.name != "synthetic" and not any(dataset.references or ()):
        raise InputError(f"{dataset.name} has no reference answers. Scoring needs a column called output.")


def spell_ids(answers: Sequence[Ids]) -> list[str]:
    """Where no tokenizer applies, each id stands as a word."""
    return [" ".join(map(str, ids[ids != LLAMA2_EOS_ID].tolist())) for ids in answers]


@lru_cache(maxsize=2)
def _open_decoder(model: str) -> Decoder:
    """`model` needs only its tokenizer's files. Nothing is downloaded, and no code of the model's is run."""
    folder = Path(model).expanduser()
    checkpoint = Checkpoint(model, folder) if folder.is_dir() else find_checkpoint(model, download=False)
    tokenizer = load_tokenizer(checkpoint)
    # A model's vocabulary may be padded beyond its tokenizer's.
    padded_size = checkpoint.vocab_size if (checkpoint.folder / "config.json").exists() else None
    vocab_size = max(len(tokenizer), padded_size or 0)

    def decode(answers: Sequence[Ids]) -> list[str]:
        for index, ids in enumerate(answers):
            if ids.min() < 0 or ids.max() >= vocab_size:
                raise InputError(
                    f"The answer to qsl_idx {index} holds ids from {ids.min()} to {ids.max()}, but {model} has "
                    f"{vocab_size:,} tokens. The log is damaged, or --model is not the model that ran."
                )
        texts: list[str] = []
        for start in range(0, len(answers), _DECODE_BATCH):
            batch = [ids.tolist() for ids in answers[start : start + _DECODE_BATCH]]
            texts += tokenizer.batch_decode(batch, skip_special_tokens=True)
        return texts

    return decode


def _decoder(record: RunRecord | None, model: str | None, own_model_first: bool) -> Decoder:
    checkpoint = record and record.checkpoint
    if checkpoint and Path(checkpoint.folder).is_dir() and (model is None or own_model_first):
        model = checkpoint.folder
    elif model is None and record is not None:
        model = record.settings.get("model")
    if model is None:
        raise InputError("Scoring needs the tokenizer of the model that ran. Name its folder with --model.")
    return _open_decoder(model)


def _dataset(record: RunRecord | None, name: str | None) -> Dataset:
    used = record.dataset if record else None
    if used is not None and used.name == "synthetic":
        dataset = synthetic_dataset(openorca_lengths(used.rows), LLAMA2_VOCAB_SIZE)
    elif name is None and record is not None and used is not None:
        dataset = read_dataset(used.name if Path(used.name).exists() else record.settings.get("dataset", used.name))
    else:
        dataset = read_dataset(name or "openorca")
    _require_references(dataset)
    if used is not None and dataset.name != "synthetic" and dataset.content_sha256 != used.content_sha256:
        raise InputError(
            f"{dataset.name} does not hold the rows that the run was given ({used.name}, {used.rows:,} rows). "
            "Name that dataset, unchanged, with --dataset."
        )
    return dataset


def _references(dataset: Dataset, rows: list[int]) -> list[str]:
    if dataset.references is not None:
        return [dataset.references[row] for row in rows]
    # Synthetic rows have no answers. Their prompts stand in, so that a mock submission does the same work.
    assert dataset.llama2_ids is not None
    return [" ".join(map(str, dataset.llama2_ids[row])) for row in rows]


def _own_rows(folder: Path, record: RunRecord, dataset: Dataset) -> tuple[list[int], list[Finding]]:
    samples = read_samples(folder)
    rows: list[int] = samples.sort_values("qsl_index")["row"].tolist() if {"qsl_index", "row"} <= set(samples) else []
    count = record.loadgen.get("qsl_size")
    if not rows or len(rows) != count or not all(0 <= row < dataset.rows for row in rows):
        raise InputError(f"{folder / SAMPLES_FILE} does not list this run's {count} samples. Run the test again.")
    return rows, [finding for finding in record.findings if finding.severity != "info"]


def _foreign_rows(folder: Path, dataset: Dataset) -> tuple[list[int], list[Finding]]:
    """Other harnesses number samples by their row, from the first."""
    if not (folder / DETAIL_LOG).exists():
        return list(range(dataset.rows)), []
    log = read_detail_log(folder / DETAIL_LOG)
    if not log.is_accuracy:
        raise InputError(f"{log.path} is not from an accuracy run, so the log beside it holds a sample at most.")
    verdict = judge(log, None)
    count = verdict.figures.sample_count or dataset.rows
    if not 0 < count <= dataset.rows:
        raise InputError(f"The run had {count:,} samples, but {dataset.name} has {dataset.rows:,}. Check --dataset.")
    return list(range(count)), verdict.findings
