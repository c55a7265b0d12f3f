"""Turn a dataset's rows into the token ids that a model is given."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.base.errors import InputError, first_line
from harness.base.findings import Finding
from harness.data.checkpoint import Checkpoint
from harness.data.dataset import Dataset
from harness.data.lengths import LengthTable
from harness.data.token_rows import TokenRows

# Ids 0 to 2 are special in Llama 2, whose ids 3 to 258 stand for single bytes.
FIRST_PLAIN_ID = 3
LLAMA2_VOCAB_SIZE = 32000
LLAMA2_EOS_ID = 2


@dataclass(frozen=True, eq=False)
class Prompts:
    ids: TokenRows
    # How the ids were made, unless they are the dataset's own.
    note: Finding | None = None


def draw_rows(rows: int, samples: int) -> NDArray[np.int64]:
    """Whole copies, then an even spread: MLPerf's file is ordered by origin, so its head is not typical."""
    copies, rest = divmod(samples, rows)
    spread = (2 * np.arange(rest) + 1) * rows // (2 * max(rest, 1))
    return np.array(np.concatenate([np.tile(np.arange(rows), copies), spread]), dtype=np.int64)


def synthetic_dataset(lengths: LengthTable, vocab_size: int) -> Dataset:
    """Random prompts of the table's lengths."""
    total = int(lengths.prompt_tokens.sum())
    ids = np.random.default_rng(0).integers(FIRST_PLAIN_ID, vocab_size, total, dtype=np.int32)
    return Dataset(
        name="synthetic",
        rows=len(lengths),
        file_sha256=hashlib.sha256(ids.tobytes()).hexdigest(),
        llama2_ids=TokenRows.from_lengths(ids, lengths.prompt_tokens),
    )


@lru_cache(maxsize=2)
def prompts_for(dataset: Dataset, checkpoint: Checkpoint | None, trust_remote_code: bool = False) -> Prompts:
    """`checkpoint` is None where there is no tokenizer: a simulation, a rehearsal or a remote model."""
    if dataset.llama2_ids is not None and (checkpoint is None or checkpoint.has_llama2_tokenizer):
        # Decoding and encoding again would lose the second BOS and the deliberate last token.
        return Prompts(dataset.llama2_ids)
    if dataset.questions is None or dataset.system_prompts is None:
        raise InputError(
            f"{dataset.name} holds only Llama-2 token ids, and the model has another tokenizer. "
            "Add a question column, or use a Llama-2 model."
        )
    pairs = list(zip(dataset.system_prompts, dataset.questions, strict=True))
    plain_texts = [f"{system}\n\n{question}".lstrip() for system, question in pairs]
    if checkpoint is None:
        # English takes about four bytes a token.
        rows = [np.frombuffer(text.encode(errors="replace")[::4], np.uint8) for text in plain_texts]
        ids = TokenRows.from_rows([row.astype(np.int32) + FIRST_PLAIN_ID for row in rows])
        return Prompts(ids, _note(dataset, "there is no tokenizer, so ids stand in for every fourth byte"))

    tokenizer = load_tokenizer(checkpoint, trust_remote_code)
    if tokenizer.chat_template is None:
        ids = TokenRows.from_rows(tokenizer(plain_texts)["input_ids"])
        return Prompts(ids, _note(dataset, f"{checkpoint.name} has no chat template, so it gets plain text"))
    chats = [
        [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
        for system, question in pairs
    ]
    try:
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)
    except Exception as error:  # a template can raise anything, as some do on a system prompt
        raise InputError(f"The chat template of {checkpoint.name} fails: {first_line(error)}") from None
    note = _note(dataset, f"prompts were made with the chat template of {checkpoint.name}")
    return Prompts(TokenRows.from_rows(encoded["input_ids"]), note)


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Any:
    if not any((checkpoint.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError(
            f"{checkpoint.folder} has no tokenizer.json or tokenizer.model. Copy it from the source model."
        )
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers has no one error type for this
        raise InputError(f"Cannot load the tokenizer in {checkpoint.folder}: {first_line(error)}") from None


def _note(dataset: Dataset, method: str) -> Finding:
    cause = "has no token ids" if dataset.llama2_ids is None else "has ids for Llama 2's tokenizer only"
    return Finding.info("prompt-encoding", f"The dataset {cause}; {method}.")
