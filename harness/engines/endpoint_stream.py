"""Read one streamed completion. An answer counts only if the server finished it and every count agrees."""

from typing import Any, Literal

import msgspec

from harness.base.errors import Fault
from harness.engines.protocol import Request

_MAX_EVENT_BYTES = 16 << 20


class _Choice(msgspec.Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class CompletionStream:
    """Feed it a response's bytes, cut anywhere. A Fault's message continues the sentence "The server ..."."""

    def __init__(self, request: Request) -> None:
        self.first_token: int | None = None
        # Chunks that brought text or ids. An empty one is no first token, and no progress.
        self.chunks = 0
        self._request = request
        self._line = b""
        self._data: list[bytes] = []
        self._ids: list[int] = []
        # While each chunk repeats the one before, `_ids` is the last chunk and these are the lengths of all.
        self._repeat_lengths: list[int] | None = []
        self._finish_reason: str | None = None
        self._counted_tokens: int | None = None

    def feed(self, received: bytes) -> None:
        """Server-sent events: `data:` lines up to a blank one."""
        *lines, self._line = (self._line + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif self._data and not line.strip():
                data, self._data = b"\n".join(self._data), []
                if data not in (b"[DONE]", b""):
                    self._take(data)
        if len(self._line) + sum(map(len, self._data)) > _MAX_EVENT_BYTES:
            raise Fault(f"sent an event of over {_MAX_EVENT_BYTES >> 20} MiB")

    def finish(self) -> tuple[list[int] | None, int, Literal["stop", "length"]]:
        """The ids if the server gave any, how many tokens there are, and why they ended."""
        self.feed(b"\n\n")
        reason, counted = self._finish_reason, self._counted_tokens
        if reason is None:
            raise Fault(f"ended the stream after {self.chunks} chunk(s), with no finish reason")
        if reason not in ("stop", "length"):
            raise Fault(f"ended the answer with finish_reason={reason!r}")
        # Ids that look cumulative may be deltas that happen to repeat. The server's count settles that.
        lengths = self._repeat_lengths
        if lengths and (lengths[0] == lengths[-1] if counted is None else counted != len(self._ids)):
            self._read_as_deltas()
        if self._ids and counted not in (None, len(self._ids)):
            raise Fault(f"sent {len(self._ids)} token ids, but counts {counted} tokens")
        count = len(self._ids) or counted
        if count is None:
            raise Fault("sent neither token ids nor usage, so its tokens cannot be counted")
        if not 0 < count <= self._request.max_tokens:
            raise Fault(f"counts {count} tokens in an answer that may have 1 to {self._request.max_tokens}")
        return self._ids or None, count, "stop" if reason == "stop" else "length"

    def _take(self, data: bytes) -> None:
        try:
            chunk = _decode_chunk(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Fault(f"sent a chunk that is no completion ({error}): {data.decode(errors='replace')}") from None
        if chunk.error or chunk.object == "error":
            raise Fault(f"reported an error: {data.decode(errors='replace')}")
        for choice in chunk.choices or ():
            if choice.prompt_token_ids and choice.prompt_token_ids != self._request.prompt:
                raise Fault("changed the prompt's token ids")
            if choice.token_ids or choice.text:
                self.chunks += 1
            if choice.token_ids:
                self._add(choice.token_ids)
            self._finish_reason = choice.finish_reason or self._finish_reason
        # Text that a decoder held back may come in one more chunk.
        if max(self.chunks - 1, len(self._ids)) > self._request.max_tokens:
            raise Fault(f"went on past max_tokens={self._request.max_tokens}")
        if chunk.usage is not None:
            if chunk.usage.completion_tokens is not None:
                self._counted_tokens = chunk.usage.completion_tokens
            if (details := chunk.usage.prompt_tokens_details) and details.cached_tokens:
                raise Fault(
                    f"took {details.cached_tokens} prompt tokens from its prefix cache. The rules allow no reuse "
                    "between queries: restart it with prefix caching off"
                )

    def _add(self, ids: list[int]) -> None:
        if self.first_token is None:
            self.first_token = ids[0]
        if self._repeat_lengths is not None and ids[: len(self._ids)] == self._ids:
            self._repeat_lengths.append(len(ids))
            self._ids = ids
        else:
            self._read_as_deltas()
            self._ids += ids

    def _read_as_deltas(self) -> None:
        if self._repeat_lengths is not None:
            self._ids = [token for length in self._repeat_lengths for token in self._ids[:length]]
            self._repeat_lengths = None
