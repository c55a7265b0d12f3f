"""Find a run's model and dataset, and make its workload of them."""

import contextlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from harness.base.errors import InputError
from harness.base.findings import Finding
from harness.config.settings import Settings
from harness.data.checkpoint import Checkpoint, CheckpointNotHere, find_checkpoint
from harness.data.dataset import NAMED_FILES, Dataset, read_dataset
from harness.data.lengths import openorca_lengths, read_lengths
from harness.data.prompts import LLAMA2_VOCAB_SIZE, draw_rows, prompts_for, synthetic_dataset
from harness.data.workload import Workload
from harness.engines.registry import engine_kind
from harness.rules.benchmarks import Benchmark
from harness.runs.rehearsal import shape_only_checkpoint

# No prompt in MLPerf's dataset is longer.
_PROMPT_ROOM_TOKENS = 1024


@dataclass(frozen=True)
class Inputs:
    """Only a dry run may lack something that it needs; `absent` then says what."""

    checkpoint: Checkpoint | None
    dataset: Dataset | None
    workload: Workload | None
    context_tokens: int
    notes: list[Finding]
    absent: list[str]


def gather_inputs(settings: Settings, benchmark: Benchmark, *, dry_run: bool) -> Inputs:
    max_new_tokens = settings.generation.max_new_tokens or benchmark.runner.generation.max_new_tokens
    absent = []
    # The dataset comes first, so that a bad one is refused before a model is downloaded.
    dataset = checkpoint = None
    if settings.dataset != "synthetic":
        if dry_run and settings.dataset in NAMED_FILES and not NAMED_FILES[settings.dataset].exists():
            absent.append(f"The dataset {NAMED_FILES[settings.dataset]} is not here; `tokenrig data` fetches it.")
        else:
            dataset = read_dataset(settings.dataset)
    try:
        checkpoint = _checkpoint(settings, download=not dry_run)
    except CheckpointNotHere as error:
        if not dry_run:
            raise
        absent.append(str(error))
    lengths_file = settings.rehearsal and settings.rehearsal.lengths
    lengths = read_lengths(Path(lengths_file).expanduser()) if lengths_file else None
    vocab_size = checkpoint.vocab_size if checkpoint else None
    if settings.dataset == "synthetic":
        id_range = min(vocab_size or LLAMA2_VOCAB_SIZE, LLAMA2_VOCAB_SIZE)
        dataset = synthetic_dataset(lengths, id_range) if lengths else _synthetic(benchmark.sample_count, id_range)
    if dataset is None or absent:
        return Inputs(checkpoint, dataset, None, _PROMPT_ROOM_TOKENS + max_new_tokens, [], absent)

    has_tokenizer = not settings.rehearsal and settings.dataset != "synthetic"
    prompts = prompts_for(dataset, checkpoint if has_tokenizer else None, settings.engine.trust_remote_code)
    if vocab_size is not None and (largest := int(prompts.ids.ids.max())) >= vocab_size:
        raise InputError(f"{dataset.name} holds token id {largest}, but the model has only {vocab_size} tokens.")
    rows = draw_rows(dataset.rows, settings.samples or dataset.rows)
    max_tokens = np.full(len(rows), max_new_tokens, dtype=np.int64)
    if settings.rehearsal:
        answers = (lengths or openorca_lengths(dataset.rows)).answer_tokens
        max_tokens = np.minimum(max_tokens, answers[rows % len(answers)])
    workload = Workload(prompts.ids, rows, max_tokens, copy_size=min(len(rows), benchmark.sample_count))
    context_tokens = _context_tokens(workload, dataset, checkpoint, max_new_tokens)
    return Inputs(checkpoint, dataset, workload, context_tokens, [prompts.note] if prompts.note else [], [])


def _checkpoint(settings: Settings, download: bool) -> Checkpoint | None:
    if settings.rehearsal and settings.engine.name != "vllm":
        raise InputError(f"A rehearsal needs the vllm engine, not {settings.engine.name}.")
    if not engine_kind(settings.engine.name).needs_checkpoint:
        # A served model's folder, where it is at hand, gives the tokenizer and says what is being served.
        if settings.engine.name == "endpoint" and settings.model is not None:
            with contextlib.suppress(CheckpointNotHere):
                return find_checkpoint(settings.model, download=False)
        return None
    if settings.model is None:
        raise InputError(f"The system {settings.system} names no model. Give one with --model.")
    if settings.rehearsal:
        return shape_only_checkpoint(settings.model, settings.rehearsal)
    checkpoint = find_checkpoint(settings.model, download=download)
    if not checkpoint.weight_files:
        raise InputError(f"{checkpoint.folder} has no weights. To run on its shape alone, use a rehearsal system.")
    return checkpoint


@lru_cache(maxsize=1)
def _synthetic(rows: int, vocab_size: int) -> Dataset:
    return synthetic_dataset(openorca_lengths(rows), vocab_size)


def _context_tokens(workload: Workload, dataset: Dataset, checkpoint: Checkpoint | None, max_new_tokens: int) -> int:
    """Sized by the whole dataset, so that tests on different parts of it can share an engine."""
    lengths = workload.prompts.lengths
    context_tokens = max(_PROMPT_ROOM_TOKENS, int(lengths.max())) + max_new_tokens
    model_limit: int | None = checkpoint.config.get("max_position_embeddings") if checkpoint else None
    if model_limit is None or context_tokens <= model_limit:
        return context_tokens
    row = int(workload.rows[lengths[workload.rows].argmax()])
    if lengths[row] + max_new_tokens > model_limit:
        raise InputError(
            f"Row {row} of {dataset.name} has a prompt of {lengths[row]:,} tokens. With {max_new_tokens:,} new "
            f"ones that exceeds the model's context of {model_limit:,}. Shorten it, or lower generation.max_new_tokens."
        )
    return model_limit
