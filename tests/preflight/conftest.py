import pytest

from harness.preflight.host_controls import ROOT_VARIABLE
from tests.preflight.fakes import write_host


@pytest.fixture(autouse=True)
def _never_this_machine(tmp_path, monkeypatch):
    monkeypatch.setenv(ROOT_VARIABLE, str(tmp_path / "host"))


@pytest.fixture
def root(tmp_path):
    return write_host(tmp_path / "host")
