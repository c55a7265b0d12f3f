"""Helpers that several test files use."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = Path(os.environ.get("TOKENRIG_TEST_DATA", ROOT.parent / "shared" / "data"))
CALIBRATION = "openorca/open_orca_gpt4_tokenized_llama.calibration_1000.pkl.gz"
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "harness"]


def need(module):
    """Skip without an optional library, except in CI, which must test the real thing."""
    if importlib.util.find_spec(module) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{module} is missing: run `make setup`")


@dataclass
class Outcome:
    status: int
    result: dict
    stderr: str

    @property
    def folder(self):
        return Path(self.result["folder"])

    def rules(self, severity="error"):
        return {finding["rule"] for finding in self.result["findings"] if finding["severity"] == severity}

    def message(self, rule):
        return next(finding["message"] for finding in self.result["findings"] if finding["rule"] == rule)


def tokenrig(*arguments, timeout_s=400, env=None):
    """Run the real command with --json. Whatever happens, it must print one object and no traceback."""
    process = subprocess.run(
        [*COMMAND, *map(str, arguments), "--json"],
        capture_output=True,
        text=True,
        timeout=timeout_s,
        env={**os.environ, **(env or {})},
    )
    assert "Traceback" not in process.stderr, process.stderr
    return Outcome(process.returncode, json.loads(process.stdout), process.stderr)


def sets(*assignments):
    return [part for assignment in assignments for part in ("--set", assignment)]


def logged_answers(folder):
    """Token ids by QSL index, from an accuracy log."""
    import numpy as np

    entries = json.loads((folder / "mlperf_log_accuracy.json").read_text())
    return {entry["qsl_idx"]: np.frombuffer(bytes.fromhex(entry["data"]), "<i4").tolist() for entry in entries}


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.05)
    return value
