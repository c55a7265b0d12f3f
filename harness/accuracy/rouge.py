"""ROUGE as MLPerf's scorer computes it: stemmed F-measures of sentence-split text, and their plain mean."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

METRICS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_SENTENCE_END = re.compile(r"""(?<=[.!?])\s+|(?<=[.!?]["')\]])\s+""")
_BATCH_PAIRS = 4096


@dataclass(frozen=True, eq=False)
class RougeScores:
    # From 0 to 1, one for each pair.
    f_measures: dict[str, NDArray[np.float64]]
    # The official `gen_len`.
    answer_characters: int
    # Whether sentences were split as the official scorer does it. Only rougeLsum and `gen_len` depend on that.
    exact_sentences: bool

    def mean(self, metric: str) -> float:
        """The figure that the official scorer prints."""
        return float(round(np.mean(self.f_measures[metric]) * 100, 4))


def score_pairs(answers: Sequence[str], references: Sequence[str]) -> RougeScores:
    from rouge_score_rs.rouge_scorer import RougeScorer

    scorer = RougeScorer(list(METRICS), use_stemmer=True)
    punkt = _nltk_splitter()
    split = punkt or _SENTENCE_END.split
    rows: list[list[float]] = []
    characters = 0
    # In batches, because the native call cannot be interrupted.
    for start in range(0, len(answers), _BATCH_PAIRS):
        targets, predictions = (
            ["\n".join(split(text.strip())) for text in texts[start : start + _BATCH_PAIRS]]
            for texts in (references, answers)
        )
        characters += sum(map(len, predictions))
        rows += [[scores[name].fmeasure for name in METRICS] for scores in scorer.score_batch(targets, predictions)]
    return RougeScores(dict(zip(METRICS, np.array(rows).T.copy(), strict=True)), characters, punkt is not None)


@cache
def _nltk_splitter() -> Callable[[str], list[str]] | None:
    """None unless NLTK and its punkt_tab data are installed. Nothing is downloaded."""
    try:
        from nltk.tokenize import sent_tokenize

        sent_tokenize("A trial.")
    except (ImportError, LookupError, OSError):
        return None
    splitter: Callable[[str], list[str]] = sent_tokenize
    return splitter
