"""`serve` without loading a model. The endpoint engine's tests drive a real one."""

import json
import shlex
import socket
import subprocess
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from harness.base.errors import InputError
from harness.base.folders import socket_folder
from harness.config.layers import CliOptions, resolve
from harness.serve import plan_server, take_address
from tests.support import COMMAND, tokenrig, wait_until

# Stands in for vLLM's entry point: it starts a helper, makes a temporary folder, and listens unless told to fail.
STAND_IN = """
import os, pathlib, socket, subprocess, sys, tempfile, time
pathlib.Path("litter").write_text(tempfile.mkdtemp())
pathlib.Path("quack_cache").write_text(os.environ["QUACK_CACHE_DIR"])
subprocess.Popen(["sleep", "600"])
if "--fail" in sys.argv:
    sys.exit("No room for the KV cache")
listener = socket.create_server((sys.argv[-3], int(sys.argv[-1])))
time.sleep(600)
"""


def plan_of(system, *assignments, port=8000, dry_run=True):
    settings = resolve(CliOptions(system, assignments=assignments), "server")
    return plan_server(settings, "127.0.0.1", port, [], dry_run=dry_run)


def test_the_command_has_the_systems_settings_environment_and_gpus_and_no_secret(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    options = "engine.options={max_num_seqs: 99, enforce_eager: false, compilation_config: {mode: 0}, hf_token: hush}"
    replicas = "replicas={count: 2, devices: [3, 1], bind_numa: false}"
    plan = plan_of(
        "mi300x_x1",
        options,
        replicas,
        "engine.env={NOTE: a b, HF_TOKEN: hush}",
        "engine.not_secret=NOTE",
    )
    words = shlex.split(plan.command)
    assert {"NOTE=a b", "HIP_VISIBLE_DEVICES=7,5", "VLLM_NO_USAGE_STATS=1"} < set(
        words[: words.index("vllm")]
    )
    assert {"--no-enforce-eager", "--no-enable-prefix-caching", "--no-numa-bind"} < set(words)
    after = dict(pairwise(words))
    assert [after[flag] for flag in ("--max-num-seqs", "--data-parallel-size", "--host")] == [
        "99",
        "2",
        "127.0.0.1",
    ]
    assert json.loads(after["--compilation-config"]) == {"mode": 0}
    assert not {"--skip-tokenizer-init", "--stream-interval"} & set(words)
    assert "hush" not in plan.command + str(plan.arguments()) and plan.env["HF_TOKEN"] == "hush"
    assert plan.left_out == ["HF_TOKEN"] and "HF_TOKEN" not in plan.command


def test_a_secret_flag_reaches_vllm_and_is_not_shown():
    settings = resolve(CliOptions("h200_x1_rehearsal"), "server")
    extra = ["--api-key=hush", "--our-header", "hush", "--tool-call-parser", "hermes", "-tp", "1"]
    plan = plan_server(settings, "127.0.0.1", 8000, extra, dry_run=True)
    assert "hush" not in plan.command and "--tool-call-parser hermes -tp 1" in plan.command
    assert plan.left_out == ["VLLM_API_KEY", "--our-header"]
    assert plan.env["VLLM_API_KEY"] == dict(pairwise(plan.arguments()))["--our-header"] == "hush"


def test_a_host_and_port_among_vllms_flags_count():
    assert take_address(None, None, []) == ("127.0.0.1", 8000, [])
    assert take_address(None, 81, ["--host", "::1", "-O3", "--port=81"]) == ("::1", 81, ["-O3"])
    for extra, words in [(["--port", "82"], "as 81 and as 82"), (["--host"], "takes one value")]:
        with pytest.raises(InputError, match=words):
            take_address(None, 81, extra)
    with pytest.raises(InputError, match="expected a number"):
        take_address(None, None, ["--port", "http"])


def test_a_tuned_system_is_served_with_its_plugin():
    plan = plan_of("h200_x1_8b")
    after = dict(pairwise(plan.arguments()))
    plugin = json.loads(after["--additional-config"])["tokenrig"]
    assert (plugin["attention"], plugin.get("last_layer", "all"), plan.env["TOKENRIG_PLUGIN"]) == (
        True,
        "all",
        "1",
    )
    assert after["--scheduler-cls"].startswith("harness.vllm_plugin.")


def test_a_demos_short_answers_do_not_shrink_the_context():
    assert "--max-model-len 2048" in plan_of("demo_vllm").command


def test_what_cannot_be_served_is_refused():
    with pytest.raises(InputError, match="demo_vllm"):
        plan_of("instant")
    with pytest.raises(InputError, match="one host"):
        plan_of("mi300x_x8", "replicas.ray=auto")


@pytest.fixture
def serve(small_model, tmp_path, vllm_installed):
    """The arguments for a server whose vLLM is the stand-in."""
    (package := tmp_path / "stand_in/vllm/entrypoints/cli").mkdir(parents=True)
    (package.parents[1] / "__init__.py").touch()
    (package / "main.py").write_text(STAND_IN)
    return [
        "serve",
        "--model",
        str(small_model),
        "--set",
        f"engine.env.PYTHONPATH={tmp_path / 'stand_in'}",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("terminate", 0), ("kill", -9)])
def test_it_says_when_it_is_ready_holds_its_port_and_leaves_nothing(serve, ending, status):
    with subprocess.Popen(
        [*COMMAND, *serve, "--port", "0", "--json"], stdout=subprocess.PIPE, text=True
    ) as process:
        ready = json.loads("".join(iter(process.stdout.readline, "}\n")) + "}")
        port = int(ready["url"].removeprefix("http://127.0.0.1:"))
        socket.create_connection(("127.0.0.1", port)).close()
        rival = tokenrig(*serve, "--port", port)
        children = psutil.Process(process.pid).children(recursive=True)
        getattr(process, ending)()
    assert process.returncode == status and "Choose another --host or --port" in rival.message(
        "bad-input"
    )
    assert len(children) == 3
    wait_until(
        lambda: all(not child.is_running() or child.status() == "zombie" for child in children)
    )
    if ending == "kill":
        with socket_folder():  # as the next command does
            pass
    litter = Path(Path("litter").read_text())
    wait_until(lambda: not litter.exists())


@pytest.mark.slow
def test_kernels_are_cached_where_the_system_puts_vllms_cache(serve, monkeypatch):
    monkeypatch.delenv("QUACK_CACHE_DIR", raising=False)

    tokenrig(*serve, "--set", "engine.env.VLLM_CACHE_ROOT=/scratch", "--port", 0, "--", "--fail")

    assert Path("quack_cache").read_text() == "/scratch/kernels/quack"


@pytest.mark.slow
def test_a_server_that_dies_gives_its_cause(serve):
    process = subprocess.run(
        [*COMMAND, *serve, "--port", "0", "--", "--fail"], capture_output=True, text=True
    )
    assert (
        process.returncode == 3
        and "No room for the KV cache" in process.stderr
        and "Ready" not in process.stdout
    )
