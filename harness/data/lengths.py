"""Prompt and answer lengths: OpenORCA's built-in quantiles, or a user's table."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from harness.base.errors import InputError
from harness.base.files import read_text
from harness.data.tables import read_csv

# Prompts: all 24,576 rows of MLPerf's OpenORCA set. Answers: 826 real Llama-2-70B outputs in published
# TEST06 logs. The two are uncorrelated. Interpolating gives means of 222.6 and 299.7, against 222.3 and 299.8.
_QUANTILES = [*(step / 20 for step in range(20)), 0.97, 0.98, 0.99, 0.993, 1]
_PROMPT_TOKENS = [48, 73, 85, 94, 102, 109, 117, 124, 132, 141, 152, 167, 186, 207, 232, 266, 312, 390, 519,
                  614, 652, 687, 791, 837, 1021]  # fmt: skip
_ANSWER_TOKENS = [5, 70, 96, 125, 151, 167, 189, 213, 228, 247, 263, 290, 315, 336, 361, 387, 420, 471, 523,
                  636, 773, 810, 974, 1012, 1024]  # fmt: skip

_MAX_TABLE_BYTES = 64 << 20
_MAX_TOKENS = 1_000_000
_COLUMNS = {"prompt_tokens": 1, "generated_tokens": 2}  # and the least value of each

Lengths = NDArray[np.int64]


@dataclass(frozen=True)
class LengthTable:
    prompt_tokens: Lengths
    answer_tokens: Lengths

    def __len__(self) -> int:
        return len(self.prompt_tokens)


def answer_tokens_at(quantiles: ArrayLike) -> Lengths:
    return _interpolate(quantiles, _ANSWER_TOKENS)


def openorca_lengths(rows: int) -> LengthTable:
    """`rows` pairs that follow both distributions closely, in a fixed random order."""
    rng = np.random.default_rng(0)
    quantiles = (np.arange(rows) + 0.5) / rows
    return LengthTable(
        rng.permutation(_interpolate(quantiles, _PROMPT_TOKENS)), rng.permutation(answer_tokens_at(quantiles))
    )


def read_lengths(path: Path) -> LengthTable:
    """A CSV file with the columns prompt_tokens and generated_tokens."""
    table = read_csv(read_text(path, _MAX_TABLE_BYTES), path, known_columns=_COLUMNS)
    columns = []
    for name, least in _COLUMNS.items():
        if name not in table.columns:
            raise InputError(f"{path} has no {name} column. It needs {' and '.join(_COLUMNS)}.")
        values = [cell.strip().removesuffix(".0") for cell in table.columns[name]]
        for row, text in enumerate(values):
            if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= _MAX_TOKENS):
                raise InputError(
                    f"{table.where(row)}: {name} must be a whole number from {least} to {_MAX_TOKENS:,}, "
                    f"not {text!r:.40}."
                )
        columns.append(np.array([int(text) for text in values], dtype=np.int64))
    return LengthTable(*columns)


def _interpolate(quantiles: ArrayLike, tokens: list[int]) -> Lengths:
    return np.array(np.rint(np.interp(np.asarray(quantiles, dtype=float), _QUANTILES, tokens)), dtype=np.int64)
