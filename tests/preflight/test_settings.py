import http.server
import json
import re
import threading

import pytest

from harness.base.errors import InputError
from harness.data.checkpoint import find_checkpoint
from harness.data.dataset import read_dataset
from harness.engines import vllm_retired
from harness.engines.vllm_options import installed_package, option_names, refuse_unknown
from harness.preflight.dataset import check_tokenizer, describe_dataset
from harness.preflight.variables import check_variables, variable_names
from tests.preflight.fakes import llama_tensors, write_checkpoint
from tests.support import tokenrig


@pytest.fixture
def package(vllm_installed):
    return installed_package()


def test_the_advice_holds_for_the_installed_vllm(package):
    advice = " ".join([*vllm_retired.OPTIONS.values(), *vllm_retired.VARIABLES.values()])
    advised_options = set(re.findall(r"\b[a-z]+(?:_[a-z]+)+\b", advice)) - vllm_retired.OPTIONS.keys()

    assert not vllm_retired.OPTIONS.keys() & option_names(package)
    assert not vllm_retired.VARIABLES.keys() & variable_names(package)
    assert {"attention_backend"} < advised_options <= option_names(package)
    assert {"VLLM_ROCM_USE_AITER"} < set(re.findall(r"VLLM_\w+", advice)) <= variable_names(package)


def test_ignored_variables_get_a_replacement_or_a_spelling(package):
    system = {"VLLM_FP8_PADDING": "1", "VLLM_ROCM_USE_AITER": "1", "HIP_FORCE_DEV_KERNARG": "1"}
    shell = {"VLLM_ROCM_USE_AITR": "1", "VLLM_LLAMA2_MLPERF_SCHED": "1", "PATH": ""}

    padding, scheduler, typo = (finding.message for finding in check_variables(system, shell, package))

    assert "engine.env.VLLM_FP8_PADDING" in padding and "VLLM_ROCM_FP8_PADDING" in padding
    assert "in the environment" in scheduler and "prefill_schedule_interval" in scheduler
    assert "Did you mean VLLM_ROCM_USE_AITER?" in typo


def test_retired_names_are_known_without_vllm():
    assert len(check_variables({"VLLM_USE_V1": "0", "VLLM_ANYTHING": "1"}, {}, None)) == 1
    with pytest.raises(InputError, match=r"^engine.options.num_scheduler_steps .*async_scheduling[^\n]*$"):
        refuse_unknown({"num_scheduler_steps": 9, "max_num_seqs": 1}, None)


def test_mlperfs_ids_pass_and_encoded_ones_do_not(tmp_path, calibration_file):
    llama = find_checkpoint(str(write_checkpoint(tmp_path / "model", llama_tensors(fp8=False))))
    official = read_dataset(str(calibration_file))
    rows = [official.llama2_ids[0], official.llama2_ids[1][1:], official.llama2_ids[2][:-1], [1]]
    (tmp_path / "altered.jsonl").write_text("".join(json.dumps({"tok_input": ids}) + "\n" for ids in rows))

    (no_tokenizer,) = check_tokenizer(official, llama)
    _, altered = check_tokenizer(read_dataset("altered.jsonl"), llama)

    assert "MLPerf's calibration set" in describe_dataset(official).message
    assert "no tokenizer.json" in no_tokenizer.message
    assert re.match(r"3 prompts .* first in row 1,", altered.message)


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        code = {"gated": "GatedRepo", "absent": "RepoNotFound"}.get(self.path.split("/")[2])
        self.send_response({"GatedRepo": 403, "RepoNotFound": 404, None: 200}[code])
        for name, value in {"X-Error-Code": code or "", "ETag": '"0"', "Content-Length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()


@pytest.mark.parametrize(("name", "errors"), [("gated", {"gated-model"}), ("absent", {"model"}), ("open", set())])
def test_access_to_a_hub_model_is_checked_without_downloading_it(tmp_path, name, errors):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        outcome = tokenrig("doctor", "--model", f"owner/{name}", env=env)
        hub.shutdown()

    assert (outcome.status, outcome.rules()) == (len(errors), errors)
    assert not list(tmp_path.rglob("snapshots"))


def test_doctor_passes_a_sound_system_and_writes_nothing(tmp_path):
    outcome = tokenrig("doctor", "--system", "instant")

    assert (outcome.status, outcome.result["passed"]) == (0, True)
    assert not list(tmp_path.iterdir())
    assert tokenrig("doctor", "--system", "instnt").status == 2
