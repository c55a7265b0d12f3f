"""Each benchmark's scores, as its official script computes and prints them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.accuracy import exact_match
from harness.accuracy.sentences import one_sentence_a_line
from harness.base.errors import InputError
from harness.base.findings import Finding
from harness.rules.benchmarks import Benchmark

ROUGE = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_EXACT_MATCHES = {"niah_em": exact_match.needles, "qa_em": exact_match.question}
# What a dataset's metric column may say.
ROW_METRICS = ("rouge", *_EXACT_MATCHES)
_BATCH_PAIRS = 1024


@dataclass(frozen=True, eq=False)
class RowScores:
    # By key of accuracy.txt, from 0 to 100. NaN where a row does not count for that key.
    points: dict[str, NDArray[np.float64]]
    # The official `gen_len`.
    answer_characters: int
    findings: list[Finding]


@dataclass(frozen=True)
class Scorer:
    rouge: tuple[str, ...] = ROUGE
    # Whether what is judged depends on where sentences end.
    needs_punkt: bool = True
    decimals: int | None = 4
    quoted: bool = False
    counts: tuple[str, ...] = ("gen_len", "gen_num", "gen_tok_len", "tokens_per_sample")

    def score(self, answers: Sequence[str], references: Sequence[str], metrics: Sequence[str] | None) -> RowScores:
        pairs = [tuple(map(one_sentence_a_line, pair)) for pair in zip(answers, references, strict=True)]
        matched = {row: _EXACT_MATCHES[name] for row, name in enumerate(metrics or ()) if name != "rouge"}
        points = {name: np.full(len(pairs), np.nan) for name in ("exact_match", *self.rouge)}
        strict = points["exact_match"].copy()
        for row, match in matched.items():
            points["exact_match"][row], strict[row] = match(*pairs[row])
        self._fill_in_rouge(points, pairs, [row for row in range(len(pairs)) if row not in matched])
        return RowScores(
            {name: values for name, values in points.items() if not np.isnan(values).all()},
            sum(len(answer) for answer, _ in pairs),
            _flattery(points["exact_match"], strict),
        )

    def figures(self, scores: RowScores, tokens: Sequence[int]) -> dict[str, float]:
        means = {name: float(np.nanmean(points)) for name, points in scores.points.items()}
        return {
            **{name: mean if self.decimals is None else round(mean, self.decimals) for name, mean in means.items()},
            "gen_len": scores.answer_characters,
            "gen_num": len(tokens),
            "gen_tok_len": sum(tokens),
            "tokens_per_sample": round(sum(tokens) / len(tokens), 1),
        }

    def printed(self, figures: dict[str, float]) -> dict[str, float | str]:
        """The line of accuracy.txt."""
        scores = {name: figures[name] for name in ("exact_match", *self.rouge) if name in figures}
        counts = {name: figures[name] for name in self.counts}
        return {**{name: str(value) if self.quoted else value for name, value in scores.items()}, **counts}

    def _fill_in_rouge(
        self, points: dict[str, NDArray[np.float64]], pairs: Sequence[tuple[str, ...]], rows: list[int]
    ) -> None:
        from rouge_score_rs.rouge_scorer import RougeScorer

        scorer = RougeScorer(list(self.rouge), use_stemmer=True)
        # In batches, because the native call cannot be interrupted.
        for start in range(0, len(rows), _BATCH_PAIRS):
            batch = rows[start : start + _BATCH_PAIRS]
            scores = scorer.score_batch([pairs[row][1] for row in batch], [pairs[row][0] for row in batch])
            for name in self.rouge:
                points[name][batch] = [100 * score[name].fmeasure for score in scores]


_SCORERS = {
    "openorca": Scorer(needs_punkt=False),
    "cnn_dailymail": Scorer(quoted=True, counts=("gen_len", "gen_num")),
    "long_context": Scorer(rouge=("rougeL",), decimals=None),
}


def scorer_of(benchmark: Benchmark) -> Scorer:
    if benchmark.runner.scorer not in _SCORERS:
        raise InputError(f"{benchmark.name} names the scorer {benchmark.runner.scorer}. Known: {', '.join(_SCORERS)}.")
    return _SCORERS[benchmark.runner.scorer]


def _flattery(official: NDArray[np.float64], strict: NDArray[np.float64]) -> list[Finding]:
    if not (flattered := int((official > strict).sum())):
        return []
    message = (
        f"The official scorer gives {flattered:,} answer(s) credit for a wrong or missing UUID, or for a fragment of "
        f"the reference, even an empty one. Without that, exact_match would be {np.nanmean(strict):.4f}, not "
        f"{np.nanmean(official):.4f}. The official figure is the one that counts."
    )
    return [Finding.warning("lenient-match", message)]
