import hashlib
import json
import resource
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from harness.base.console import make_console
from harness.base.errors import Fault
from harness.config.layers import Choices, resolve
from harness.runs.plan import prepare
from harness.runs.progress import RunView
from harness.submission import flow
from harness.submission.request import Request
from harness.submission.workspace import Workspace
from tests.submission.fixture import FIELDS
from tests.support import COMMAND, sets, tokenrig, wait_until

# Too short for the rules, so the last check fails on these and nothing else.
SHORT = ("submit", "--mock", "--system", "instant", *sets("samples=100", "qps=2000"))
TOO_SHORT = {"dataset-size", "min-duration", "sample-count", "early-stopping", "accuracy-coverage"}
RESULT = "open/mock/results/instant_simulated/simulated-llama2-70b-99.9"


def folders(outcome):
    return {(run["scenario"], run["mode"]): Path(run["folder"]) for run in outcome.result["runs"]}


def names(outcome):
    return {test: folder.name for test, folder in folders(outcome).items()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return tokenrig(*SHORT, "--out", tmp_path_factory.mktemp("mock") / "out")


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "résumé d'essai")


def test_a_mock_runs_every_test_on_one_engine_and_says_what_it_is(finished):
    assert (finished.status, finished.rules(), finished.result["submittable"]) == (1, TOO_SHORT, False)
    assert len(folders(finished)) == 6
    assert finished.stderr.count("Loading") == 1
    assert "simulated" in finished.rules("warning")
    system = json.loads((finished.folder / "open/mock/systems/instant_simulated.json").read_text())
    assert "simulated" in system["system_name"]
    assert "SIMULATED" in system["hw_notes"]
    assert "simulated" in tokenrig("check", finished.folder / RESULT / "Server/TEST06").rules("warning")


def test_the_accuracy_log_is_truncated_and_its_original_kept(finished):
    whole = (folders(finished)["server", "accuracy"] / "mlperf_log_accuracy.json").read_bytes()
    folder = finished.folder / RESULT / "Server/accuracy"
    assert len(json.loads(whole)) == 100
    assert (folder / "mlperf_log_accuracy.json").read_bytes() == whole[:4096] + b"\n\n...\n\n" + whole[-4096:]
    assert (folder / "accuracy.txt").read_text().split("hash=")[1:] == [hashlib.sha256(whole).hexdigest() + "\n"]


def test_the_trees_system_file_gives_the_settings_that_ran(finished):
    system = next(finished.folder.glob("open/mock/src/*/tokenrig/instant_simulated.yaml"))
    record = json.loads((folders(finished)["server", "performance"] / "run.json").read_text())
    settings = resolve(Choices(str(system)), "server").model_dump(mode="json")
    assert {**settings, "system": "instant"} == record["settings"]
    assert (system.parent / "harness/loadgen/sut.py").is_file()


def test_running_it_again_repeats_nothing_and_keeps_an_edited_tree(finished, out):
    (out / RESULT / "Server/README.md").write_text("My notes")
    again = tokenrig(*SHORT, "--out", out)
    assert names(again) == names(finished)
    assert "Loading" not in again.stderr
    assert [path.read_text() for path in out.glob(f"runs/*earlier-tree/{RESULT}/Server/README.md")] == ["My notes"]


def test_only_tests_that_changed_or_were_damaged_are_repeated(finished, out):
    log = out / "runs" / names(finished)["offline", "accuracy"] / "mlperf_log_accuracy.json"
    log.write_bytes(log.read_bytes()[:-500])
    again = tokenrig(*SHORT, "--out", out, "--qps", 1500)
    repeated = {test for test, name in names(again).items() if name != names(finished)[test]}
    assert repeated == {("offline", "accuracy"), ("server", "performance")}

    planned = tokenrig(*SHORT, "--out", out, *sets("server.engine.options.max_num_seqs=64"), "--dry-run")
    assert {scenario for scenario, _ in names(planned)} == {"offline"}
    assert "differs in engine.options.max_num_seqs (64 against 1024)" in planned.stderr


@pytest.mark.parametrize(
    "other", [("--dataset", "sample"), ("--round", "v5.1"), ("--model", "other"), sets("replicas.count=2")]
)
def test_a_folder_never_mixes_checkpoints_datasets_rounds_or_machines(out, other):
    outcome = tokenrig(*SHORT, "--out", out, *other)
    assert outcome.status == 2
    assert "cannot be mixed" in outcome.message("bad-input")


def test_a_killed_submission_resumes_and_leaves_no_orphan():
    process = subprocess.Popen([*COMMAND, *SHORT, "--qps", "1", "--out", "out"], stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: list(Path("out").glob("runs/*server-performance/mlperf_log_detail.txt")))
        children = psutil.Process(process.pid).children(recursive=True)
        second = tokenrig(*SHORT, "--out", "out")
    finally:
        process.kill()
        process.wait()
    assert "Another `tokenrig submit`" in second.message("bad-input")
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    assert not Path("out/open").exists()

    before = {path.name for path in Path("out/runs").glob("2*")}
    resumed = tokenrig(*SHORT, "--out", "out")
    assert {scenario for (scenario, _), name in names(resumed).items() if name in before} == {"offline"}
    assert (resumed.rules(), len(list(Path("out/runs").glob("2*")))) == (TOO_SHORT, 7)


def test_a_failed_test_ends_its_scenario_and_no_tree_is_written(out):
    shutil.rmtree(out / "open")
    outcome = tokenrig(*SHORT, "--out", out, *sets("server.loadgen.ttft_limit_ms=0.0001"))
    assert (outcome.status, outcome.rules()) == (1, {"ttft-limit"})
    assert not (out / "open").exists()


def test_finished_runs_can_be_packaged_with_the_users_paperwork(finished):
    Path("system.json").write_text(json.dumps(FIELDS, indent="\t"))
    outcome = tokenrig("submit", *folders(finished).values(), "--mock", "--description", "system.json")
    assert outcome.rules() == TOO_SHORT
    system = json.loads(
        Path("results/mock-submission/open/Fixture/systems/synthetic_fixture_simulated.json").read_text()
    )
    assert (system["division"], system["system_name"]) == ("open", "Synthetic test fixture (simulated)")


def test_runs_that_do_not_belong_are_refused(finished, out):
    runs = [out / "runs" / name for name in names(finished).values()]
    assert "cannot be submitted" in tokenrig("submit", *runs).message("bad-input")
    assert "lack these tests: Offline performance" in tokenrig("submit", "--mock", *runs[1:]).message("bad-input")
    record = runs[1] / "run.json"
    record.write_text(record.read_text().replace('"max_num_seqs": 1024', '"max_num_seqs": 8'))
    assert "differ in engine.options.max_num_seqs" in tokenrig("submit", "--mock", *runs).message("bad-input")
    assert not list(Path().glob("results/*/open"))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("submit", "--system", "instant"), "Not submittable: no model runs"),
        ((*SHORT, "--division", "closed"), "open division only"),
        ((*SHORT, "--target", "99"), "v6.1 has no 99% target"),
        ((*SHORT, "--out", "."), "holds other files"),
    ],
)
def test_refusals_come_before_any_run(arguments, reason):
    Path("notes.txt").write_text("mine")
    outcome = tokenrig(*arguments)
    assert outcome.status == 2
    assert reason in outcome.message("bad-input")
    assert [path.name for path in Path().iterdir()] == ["notes.txt"]


def test_a_missed_floor_ends_a_closed_submission_and_is_tried_again(monkeypatch, demo_model):
    """A short simulation is passed off as a full run, by patching the two judges that would refuse it."""
    monkeypatch.setattr("harness.runs.plan.classify", lambda *_: ("full", []))
    for module in ("harness.runs.judging", "harness.logs.verdict"):
        monkeypatch.setattr(f"{module}.rule_breaches", lambda *_: [], raising=False)
    Path("system.json").write_text(json.dumps(FIELDS))
    request = Request(
        workspace=Workspace(Path("out")),
        division="closed",
        target="99.9",
        description_file=Path("system.json"),
        mock=False,
        dry_run=False,
    )
    choices = Choices("instant", flags={"dataset": "sample", "model": str(demo_model)})
    plans = {scenario: prepare(resolve(choices, scenario)) for scenario in ("offline", "server")}
    for attempts in (1, 2):
        outcome = flow.submit(request, plans, {}, RunView(make_console(stderr=True)))
        assert {finding.rule for finding in outcome.findings} == {"accuracy-floor", "resume"}
        tests = sorted(run.record.mode for run in request.workspace.finished_runs())
        assert tests == ["accuracy"] * attempts + ["performance"]
    assert not Path("out/closed").exists()


def test_a_failed_write_leaves_the_earlier_tree_whole(out):
    def write_too_much(folder):
        folder.mkdir(parents=True)
        (folder / "log").write_bytes(bytes(1 << 20))

    before = sorted(out.rglob("*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, limits[1]))
    try:
        with pytest.raises(Fault, match="Cannot write"):
            Workspace(out).install_tree("open", "mock", write_too_much)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(out.rglob("*")) == before
