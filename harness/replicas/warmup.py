"""Estimate an engine's sustained rate from one batch of warm-up requests."""

import time
from collections.abc import Sequence

from harness.engines.protocol import Event, Finished, Request


class RateMeter:
    """A batch's long tail runs on a nearly idle engine, so the rate is taken only until half have finished:
    the tokens processed by then, prompts included, over the tokens that a sample needs."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._start_s = time.monotonic()
        self._prompt_tokens = {request.id: len(request.prompt) for request in requests}
        self._first_token_s: dict[int, float] = {}
        self._finished: dict[int, tuple[float, int]] = {}

    def note(self, events: Sequence[Event]) -> None:
        elapsed_s = time.monotonic() - self._start_s
        for event in events:
            if isinstance(event, Finished):
                self._finished[event.id] = (elapsed_s, len(event.tokens))
            else:
                self._first_token_s[event.id] = elapsed_s

    def samples_per_second(self) -> float:
        ends = sorted(self._finished.values())
        half_done_s, _ = ends[len(ends) // 2]
        # Each running request gains one token a step, so those that just ended tell how far the rest have come.
        pace = [
            (end_s - self._first_token_s[id_], tokens)
            for id_, (end_s, tokens) in self._finished.items()
            if end_s <= half_done_s
        ]
        tokens_per_s = sum(tokens for _, tokens in pace) / max(sum(span_s for span_s, _ in pace), 1e-9)
        done = total = 0.0
        for id_, (end_s, tokens) in self._finished.items():
            total += self._prompt_tokens[id_] + tokens
            if (running_s := half_done_s - self._first_token_s[id_]) >= 0:
                generated = tokens if end_s <= half_done_s else min(tokens, running_s * tokens_per_s)
                done += self._prompt_tokens[id_] + generated
        return done / total * len(ends) / half_done_s
