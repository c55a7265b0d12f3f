import json
import os
from contextlib import ExitStack

import pytest

from harness.base import redaction
from harness.base.environment import set_library_defaults
from tests import forked_children
from tests.support import CALIBRATION, DEMO_MODEL, OFFICIAL_CHECKER, SHARED_DATA, STARTUP, need

set_library_defaults()
# OpenMP's threads spin while they wait, which makes a CPU engine many times slower on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# No test reads or changes this machine's settings. Those of host tuning give a stand-in tree.
os.environ["TOKENRIG_HOST_ROOT"] = "/absent"
# From a developer's shell, it would add a warning to the findings that tests compare.
os.environ.pop("VLLM_LOOPBACK_IP", None)
# Those of `make test ARGS=...` would reach the targets that tests try.
os.environ.pop("ARGS", None)
os.environ.pop("MAKEFLAGS", None)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(STARTUP)]))


# Each takes a minute or more. They go first, so that none is left to run alone at the end.
LONGEST_FILES = [
    "test_end_to_end",
    "test_in_vllm",
    "test_contract",
    "test_ray",
    "test_vllm",
    "test_search",
    "test_without_gpu",
]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST_FILES)}
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(
        key=lambda item: (places.get(item.path.stem, len(places)), item.path not in slow_files)
    )


def pytest_configure(config):
    """The first process starts the servers, and its workers share them."""
    if forked_children.SERVERS_VARIABLE not in os.environ:
        servers = ExitStack()
        servers.enter_context(forked_children.running_servers())
        config.add_cleanup(servers.close)
    forked_children.use_servers()


@pytest.fixture(autouse=True)
def _a_real_models_commands_share_their_import_of_transformers(request, monkeypatch):
    if "demo_model" in request.fixturenames:
        tokenizers = ("transformers.models.auto.tokenization_auto",)
        monkeypatch.setattr("tests.support.also_preloaded", tokenizers)


@pytest.fixture(autouse=True)
def _no_secret_of_an_earlier_test(monkeypatch):
    monkeypatch.setattr(redaction, "_concealed", set())


@pytest.fixture
def shared_data():
    """Public data that is kept outside the repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the public test data is not at {SHARED_DATA}; set TOKENRIG_TEST_DATA")
    return SHARED_DATA


@pytest.fixture(scope="session")
def official_checker():
    """A checkout of mlcommons/inference, for --official-checker. It may be read-only."""
    if not OFFICIAL_CHECKER.is_dir():
        pytest.skip(
            f"MLCommons' checker is not at {OFFICIAL_CHECKER}; set TOKENRIG_OFFICIAL_CHECKER"
        )
    return OFFICIAL_CHECKER


@pytest.fixture
def calibration_file(shared_data):
    return shared_data / CALIBRATION


@pytest.fixture(scope="session")
def vllm_installed():
    need("vllm")


@pytest.fixture(scope="session")
def demo_model():
    from harness.data.checkpoint import find_checkpoint

    return find_checkpoint(DEMO_MODEL).folder


@pytest.fixture(scope="session")
def small_model(demo_model, tmp_path_factory):
    """The demo model cut to two layers: real weights and tokenizer, quick to run, and no good at English."""
    from safetensors.torch import load_file, save_file

    folder = tmp_path_factory.mktemp("small-model")
    for path in demo_model.glob("*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 2}))
    tensors = load_file(demo_model / "model.safetensors")
    kept = {
        name: tensor
        for name, tensor in tensors.items()
        if ".layers." not in name or int(name.split(".")[2]) < 2
    }
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="session")
def fixture_results(tmp_path_factory):
    from tests.submission.fixture import make_results

    return make_results(tmp_path_factory.mktemp("fixture-runs"))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Commands write below the working directory."""
    monkeypatch.chdir(tmp_path)
