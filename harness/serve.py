"""Keep a system's engine up behind vLLM's own OpenAI-compatible server."""

import contextlib
import json
import os
import shlex
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil

from harness.base.environment import LIBRARY_DEFAULTS
from harness.base.errors import Fault, InputError
from harness.base.findings import Finding
from harness.base.folders import socket_folder, temp_variables
from harness.base.redaction import REDACTED
from harness.config.layers import with_overrides
from harness.config.parallelism import data_parallel_size
from harness.config.secrets import OPTION_VARIABLES, conceal_secrets, variables_without_secrets
from harness.config.settings import Settings
from harness.data.checkpoint import Checkpoint
from harness.engines.registry import engine_kind
from harness.engines.vllm.caches import cache_variables
from harness.engines.vllm.flags import Flag, join_flags, split_flags
from harness.engines.vllm.options import engine_environment
from harness.engines.vllm.server import serve_arguments
from harness.replicas import placement
from harness.replicas.child import Child
from harness.runs.deployment import Deployment, check_libraries, plan_deployment
from harness.runs.inputs import find_model
from harness.runs.review import Review
from harness.runs.workload import context_limit

_DEFAULT_HOST = "127.0.0.1"
_DEFAULT_PORT = 8000
_MAX_PORT = 65535
_POLL_S = 0.5
# Under the ten seconds after which an interrupt is raised again.
_GRACE_S = 4


@dataclass(frozen=True)
class ServerPlan:
    settings: Settings
    deployment: Deployment
    findings: list[Finding]
    host: str
    port: int
    # For vLLM's front end, as the user typed them.
    extra: Sequence[str]

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        if ":" in host:
            host = f"[{host}]"
        uses_tls = any(word.startswith("--ssl-") for word in self.extra)
        scheme = "https" if uses_tls else "http"
        return f"{scheme}://{host}:{self.port}"

    @property
    def is_on_loopback(self) -> bool:
        return self.host in ("localhost", "::1") or self.host.startswith("127.")

    @property
    def env(self) -> dict[str, str]:
        spec = self.deployment.engine
        env = spec.env | engine_environment(spec)
        for flag in self._flags:
            if _goes_in_a_variable(flag):
                env[OPTION_VARIABLES[flag.name]] = flag.values[0]
        devices = [device for replica in self.deployment.replicas for device in replica.devices]
        return env | placement.visibility(devices, {**os.environ, **env})

    def arguments(self) -> list[str]:
        """What follows `vllm serve`."""
        flags = [flag for flag in self._flags if not _goes_in_a_variable(flag)]
        model, *_ = self._words
        return [model, *join_flags(flags)]

    @property
    def secret_flags(self) -> list[Flag]:
        """Those among the arguments that may not be shown."""
        return [
            flag
            for flag in self._flags
            if flag.may_be_secret(self._not_secret) and not _goes_in_a_variable(flag)
        ]

    @property
    def command(self) -> str:
        """For a shell, without what `left_out` names."""
        defaults = {name: os.environ.get(name, value) for name, value in LIBRARY_DEFAULTS.items()}
        variables = variables_without_secrets(defaults | self.env, self._not_secret)
        assignments = [
            f"{name}={shlex.quote(value)}"
            for name, value in variables.items()
            if REDACTED not in value
        ]
        model, *words = self.arguments()
        secret_flags = self.secret_flags
        flags = [flag for flag in split_flags(words) if flag not in secret_flags]
        return " ".join([*assignments, shlex.join(["vllm", "serve", model, *join_flags(flags)])])

    @property
    def left_out(self) -> list[str]:
        """The variables and flags that `command` lacks, since their values may be secret."""
        variables = variables_without_secrets(self.env, self._not_secret)
        names = [name for name, value in variables.items() if REDACTED in value]
        return names + [flag.spelling for flag in self.secret_flags]

    @property
    def _not_secret(self) -> list[str]:
        return self.settings.engine.not_secret

    @cached_property
    def _words(self) -> list[str]:
        """The model, and then the flags."""
        settings = self.settings
        defaults: dict[str, object] = {"served_model_name": settings.model}
        if settings.replicas.count > 1:
            defaults["data_parallel_size"] = settings.replicas.count
        if not settings.replicas.bind_numa:
            defaults["numa_bind"] = False
        words = serve_arguments(self.deployment.engine, **defaults)
        return [*words, *self.extra, "--host", self.host, "--port", str(self.port)]

    @property
    def _flags(self) -> list[Flag]:
        _model, *flag_words = self._words
        return split_flags(flag_words)


def _goes_in_a_variable(flag: Flag) -> bool:
    return flag.name in OPTION_VARIABLES and len(flag.values) == 1


def take_address(
    host: str | None, port: int | None, extra: Sequence[str]
) -> tuple[str, int, list[str]]:
    """The host and port, given before `--` or after it, and the rest of what came after it."""
    flags = split_flags(extra)
    host = _one_value("host", host, flags) or _DEFAULT_HOST
    port_text = _one_value("port", port, flags) or str(_DEFAULT_PORT)
    if not port_text.isdecimal() or int(port_text) > _MAX_PORT:
        raise InputError(f"--port is {port_text}; expected a number from 0 to {_MAX_PORT}.")
    others = [flag for flag in flags if flag.name not in ("host", "port")]
    return host, int(port_text), join_flags(others)


def _one_value(name: str, ours: object, flags: list[Flag]) -> str | None:
    """Of an option that both tokenrig and vLLM have. None if neither is given it."""
    values = set()
    if ours is not None:
        values.add(str(ours))
    for flag in flags:
        if flag.name != name:
            continue
        if len(flag.values) != 1:
            raise InputError(f"{flag.spelling} takes one value.")
        values.update(flag.values)
    if len(values) > 1:
        raise InputError(f"--{name} is given as {' and as '.join(sorted(values))}. Give one.")
    return next(iter(values), None)


def plan_server(
    settings: Settings, host: str, port: int, extra: Sequence[str], *, dry_run: bool
) -> ServerPlan:
    """A run's checks, but for the dataset, since clients bring the prompts."""
    if not engine_kind(settings.engine.name).can_serve:
        raise InputError(
            f"serve starts vLLM's server, and the engine of {settings.system} is "
            f"{settings.engine.name}. Choose a --system with the vllm engine, such as demo_vllm."
        )
    if settings.replicas.ray:
        raise InputError(
            "serve runs on one host. Start it on each, with --set replicas.ray=null and its own "
            "count."
        )
    if settings.replicas.count > 1 and data_parallel_size(settings.engine.options) > 1:
        raise InputError(
            "One vLLM server has one data-parallel group, and this system has a group for each "
            "replica. Serve each with --set replicas.count=1 and its own replicas.devices and --port."
        )
    for flag in split_flags(extra):
        conceal_secrets(flag.as_setting, settings.engine.not_secret)
    if "last_layer" in settings.engine.plugin:  # a client may ask for a prompt's log-probabilities
        settings = with_overrides(settings, {"engine.plugin.last_layer": "all"})
    review = Review.of_run(dry_run=dry_run)
    review.take(check_libraries(settings))
    found_model = find_model(settings, settings.rules.benchmark, download=review.may_download)
    checkpoint = review.take(found_model)
    deployment = plan_deployment(
        settings, checkpoint, _context_tokens(settings, checkpoint), review
    )
    findings = review.unchecked + review.findings
    if settings.rehearsal:
        message = "The weights are random, so the answers mean nothing."
        findings.insert(0, Finding.warning("rehearsal", message))
    if not dry_run:
        port = _free_port(host, port)
    return ServerPlan(settings, deployment, findings, host, port, extra)


def _context_tokens(settings: Settings, checkpoint: Checkpoint | None) -> int:
    """Clients may send the benchmark's longest prompt and ask for its longest answer."""
    task = settings.rules.benchmark.task
    answer_room = max(settings.generation.max_new_tokens or 0, task.generation.max_new_tokens)
    wanted = task.dataset.max_prompt_tokens + answer_room
    return min(wanted, context_limit(checkpoint) or wanted)


@contextlib.contextmanager
def serving(plan: ServerPlan, log_path: Path, tick: Callable[[], None]) -> Iterator[Child]:
    """Yields once the server listens, which vLLM does only when its engines are ready."""
    with socket_folder() as scratch, contextlib.ExitStack() as stack:
        env = temp_variables(scratch) | plan.env
        env |= cache_variables({**os.environ, **env})
        launch = {"arguments": plan.arguments(), "may_be_secret": bool(plan.secret_flags)}
        server = Child("harness.engines.vllm.server", json.dumps(launch).encode(), log_path, env)
        stack.callback(_stop, server)
        limit_s = plan.settings.timeouts.startup_s
        deadline_s = time.monotonic() + limit_s
        while not _listens(server.pid, plan.port):
            watch(server)
            tick()
            if time.monotonic() > deadline_s:
                raise Fault(
                    f"vLLM's server was not ready in {limit_s:g} s (timeouts.startup_s). "
                    f"Its log is {log_path}."
                )
        yield server


def _stop(server: Child) -> None:
    if server.cause_of_death() is None:
        os.kill(server.pid, signal.SIGTERM)
    server.stop(_GRACE_S)


def watch(server: Child) -> None:
    """Wait a moment, and raise if the server has died."""
    time.sleep(_POLL_S)
    cause = server.cause_of_death()
    if cause is not None:
        raise Fault(f"vLLM's server {cause}")


def _free_port(host: str, port: int) -> int:
    """`port` if it is free, or for 0 some port that is."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as listener:
            _address, bound_port, *_ = listener.getsockname()
            return int(bound_port)
    except (OSError, TypeError) as error:  # a name that cannot be encoded is a TypeError
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None


def _listens(pid: int, port: int) -> bool:
    """Asked of the processes, since another program on that port would answer a request too."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            for connection in process.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
                    return True
    return False
