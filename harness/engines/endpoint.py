"""A model that is already served, through OpenAI-compatible streaming completions."""

import asyncio
import contextlib
import itertools
import os
import re
import resource
from collections import deque
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import Field

from harness.base.errors import InputError
from harness.base.schema import Strict, validate
from harness.engines.endpoint_stream import CompletionStream
from harness.engines.protocol import EngineInfo, EngineSpec, EngineStats, Event, Finished, FirstToken, Request

if TYPE_CHECKING:
    from harness.engines.endpoint_server import Server

_STEP_S = 0.002
_CONNECT_TIMEOUT_S = 60
# Servers close an idle connection after 5 s, and a request sent just then would be lost.
_KEEP_ALIVE_S = 2
_SPARE_FILES = 256


class Options(Strict):
    served_model: str | None = None
    api_key_env: str = "OPENAI_API_KEY"
    # For each URL and replica. Further requests wait here, and that counts in their latency.
    max_streams: int = Field(default=4096, ge=1, le=60_000)
    stream_interval: int | None = Field(default=None, ge=1)


def effective_options(spec: EngineSpec) -> dict[str, Any]:
    options = _options(spec)
    _api_key(options.api_key_env, {**os.environ, **spec.env})
    return {**options.model_dump(mode="json"), "urls": base_urls(spec.urls)}


def load(spec: EngineSpec) -> "EndpointEngine":
    return EndpointEngine(spec)


def base_urls(urls: tuple[str, ...]) -> list[str]:
    """Each ends in /v1. One value may hold several, between commas."""
    bases = []
    for url in (part for value in urls for part in re.split(r"[,\s]+", value) if part):
        if re.search(r"[@?#]", url):  # the message leaves the URL out, since these parts carry secrets
            raise InputError("engine.url may hold no password and no query. Put the key in OPENAI_API_KEY.")
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise InputError(f"engine.url is {url!r}; expected something like http://host:8000.")
        prefix = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", parts.path)
        bases.append(f"{parts.scheme}://{parts.netloc}{prefix}/v1")
    if not bases:
        raise InputError("The endpoint engine needs a server. Add --set engine.url=http://host:port.")
    return list(dict.fromkeys(bases))


def _options(spec: EngineSpec) -> Options:
    if any(re.fullmatch(r"(api_?)?key", name, re.IGNORECASE) for name in spec.options):
        raise InputError("A key cannot be a setting, since settings are saved. Put it in OPENAI_API_KEY.")
    return validate(Options, spec.options, "endpoint engine", prefix="engine.options.")


def _api_key(name: str, env: dict[str, str]) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise InputError("engine.options.api_key_env must be the upper-case name of a variable, not the key itself.")
    key = env.get(name, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The key in {name} holds characters that an HTTP header cannot.")
    return key


class EndpointEngine:
    """One event loop lives as long as the engine, and runs inside `step`, so no thread competes with it."""

    def __init__(self, spec: EngineSpec) -> None:
        self._options = _options(spec)
        self._loop = asyncio.new_event_loop()
        # Open streams, by server.
        self._loads: dict[Server, int] = {}
        self._waiting: deque[Request] = deque()
        self._streams: set[asyncio.Task[None]] = set()
        self._events: list[Event] = []
        self._failure: Exception | None = None
        self._progress = 0
        # Stands for each token where a server gives only their number.
        self._filler_id = next(token for token in itertools.count() if token not in spec.eos_ids)
        urls = base_urls(spec.urls)
        capacity = self._options.max_streams * len(urls)
        self._max_streams = min(capacity, _raise_file_limit(capacity + _SPARE_FILES) - _SPARE_FILES) // len(urls) or 1
        self._loop.run_until_complete(self._connect(urls, spec))
        servers = list(self._loads)
        self.info = EngineInfo(
            max_sequences=self._max_streams * len(urls),
            # The servers do the batching, so they may be given all that can be streamed at once.
            max_step_tokens=capacity * spec.context_tokens,
            not_submittable=_objection(servers, spec),
            has_token_ids=all(server.gives_token_ids for server in servers),
            details={
                "options": {**self._options.model_dump(mode="json"), "max_streams": self._max_streams},
                "servers": [{"url": server.url, "model": server.model} for server in servers],
            },
        )

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self) -> list[Event]:
        self._start_streams()
        self._loop.run_until_complete(asyncio.sleep(_STEP_S))
        if self._failure is not None:
            raise self._failure
        events, self._events = self._events, []
        return events

    def drop(self) -> None:
        """Closing a stream makes the server abandon its request."""
        self._waiting.clear()
        for stream in self._streams:
            stream.cancel()
        if self._streams:
            # A copy, since streams that have just ended leave the set before `wait` reads it.
            self._loop.run_until_complete(asyncio.wait(set(self._streams)))
        self._loads = dict.fromkeys(self._loads, 0)
        self._events, self._failure = [], None

    def stats(self) -> EngineStats:
        return EngineStats(progress=self._progress, running=len(self._streams), waiting=len(self._waiting))

    def close(self) -> None:
        self.drop()
        self._loop.run_until_complete(self._session.close())
        self._loop.close()

    async def _connect(self, urls: list[str], spec: EngineSpec) -> None:
        import aiohttp

        from harness.engines.endpoint_server import Server

        # By default aiohttp opens 100 connections and ends a request after five minutes.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
            skip_auto_headers=["Accept-Encoding"],  # compression would hold tokens back
        )
        options = self._options
        key = _api_key(options.api_key_env, dict(os.environ))
        try:
            for url in urls:
                server = Server(url, self._session, spec, key, options.api_key_env)
                await server.discover(options.served_model, options.stream_interval)
                self._loads[server] = 0
        except BaseException:
            await self._session.close()
            raise

    def _start_streams(self) -> None:
        while (
            self._waiting and self._loads[server := min(self._loads, key=self._loads.__getitem__)] < self._max_streams
        ):
            # To the back of the line, so that equally loaded servers take turns.
            self._loads[server] = self._loads.pop(server) + 1
            stream = self._loop.create_task(self._stream(server, self._waiting.popleft()))
            self._streams.add(stream)
            stream.add_done_callback(self._streams.discard)

    async def _stream(self, server: "Server", request: Request) -> None:
        started = False

        def on_progress(stream: CompletionStream) -> None:
            nonlocal started
            self._progress += 1
            token = stream.first_token if server.gives_token_ids else self._filler_id
            if not started and token is not None:
                started = True
                self._events.append(FirstToken(request.id, token))

        try:
            ids, count, reason = await server.complete(request, on_progress)
        except Exception as error:
            self._failure = self._failure or error
            return
        self._loads[server] -= 1
        self._progress += 1
        tokens = ids if ids and server.gives_token_ids else [self._filler_id] * count
        self._events.append(Finished(request.id, tokens, reason))


def _raise_file_limit(wanted: int) -> int:
    """Each stream is a socket, and the usual soft limit is 1,024. Returns the limit now in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
    return max(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _SPARE_FILES)


def _objection(servers: list["Server"], spec: EngineSpec) -> str | None:
    for server in servers:
        if not server.gives_token_ids:
            return f"the server at {server.url} gives no token ids, so the logs hold its token counts but no answers"
        if server.extensions is None:
            return f"the server at {server.url} refuses cache_salt, so it may reuse work between queries"
        if server.speculates:
            return f"the server at {server.url} decodes speculatively, which the rules forbid for Llama"
    if len({server.model for server in servers}) > 1:
        return "the servers name different models"
    if spec.vocab_size is None:
        return "the served checkpoint is unknown; give --model the folder that the server loaded"
    return None
