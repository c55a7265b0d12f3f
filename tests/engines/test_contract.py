"""What every engine must do, through real LoadGen. Adding an engine here is one entry in ENGINES."""

import json
from contextlib import ExitStack

import pytest

from harness.base.console import make_console
from harness.config.layers import Choices, changed, resolve
from harness.runs.folder import claim_folder, read_samples
from harness.runs.plan import prepare
from harness.runs.progress import RunView
from harness.runs.session import Session
from tests.engines.endpoint.vllm_server import vllm_server
from tests.support import logged_answers, need

pytestmark = pytest.mark.slow

SAMPLES = 8
MAX_NEW_TOKENS = 24
# Each engine's system, and the library that it needs.
ENGINES = {
    "transformers": ("demo", "transformers"),
    "vllm": ("demo_vllm", "vllm"),
    "onnx": ("demo_onnx", "onnxruntime_genai"),
    "endpoint": ("demo", "vllm"),
}


class Rig:
    """One loaded engine, shared by a module's tests as a submission would share it."""

    def __init__(self, session, choices, root):
        self.session, self.choices, self.root = session, choices, root

    def run(self, scenario, mode, stop_when=None, **changes):
        settings = changed(resolve(self.choices, scenario), {"samples": SAMPLES, "qps": 4, **changes})
        folder = claim_folder(self.root, f"{scenario}-{mode}")
        return self.session.run(prepare(settings, mode), folder, stop_when), folder


@pytest.fixture(scope="module", params=ENGINES)
def rig(request, demo_model, tmp_path_factory):
    system, library = ENGINES[request.param]
    need(library)
    root = tmp_path_factory.mktemp(request.param)
    (root / "not-a-run").touch()
    assignments = [
        f"generation.max_new_tokens={MAX_NEW_TOKENS}",
        "loadgen={ttft_limit_ms: 600000, tpot_limit_ms: 60000}",
    ]
    with ExitStack() as stack:
        if request.param == "endpoint":
            url = stack.enter_context(vllm_server(demo_model, root / "server.log"))
            assignments += ["engine.name=endpoint", f"engine.url={url}"]
        session = stack.enter_context(Session(RunView(make_console(stderr=True))))
        yield Rig(session, Choices(system, assignments=assignments), root)


@pytest.fixture(scope="module")
def expected(demo_model):
    """Plain `generate` on each prompt alone: no batching, paging or harness."""
    import torch
    from transformers import AutoModelForCausalLM

    settings = changed(resolve(Choices("demo"), "offline"), {"samples": SAMPLES})
    workload = prepare(settings).inputs.workload
    model = AutoModelForCausalLM.from_pretrained(demo_model, dtype=torch.float32)
    answers = {}
    for index, row in enumerate(workload.rows):
        prompt = torch.tensor([workload.prompts[row]])
        output = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=MAX_NEW_TOKENS
        )
        answers[index] = output[0, prompt.shape[1] :].tolist()
    lengths = [len(answer) for answer in answers.values()]
    assert min(lengths) < MAX_NEW_TOKENS == max(lengths), "both endings, EOS and the cap, must be exercised"
    return answers


@pytest.mark.parametrize("scenario", ["offline", "server"])
def test_logged_tokens_are_the_models_greedy_answers(rig, expected, scenario):
    record, folder = rig.run(scenario, "accuracy")

    assert record.passed
    assert logged_answers(folder) == expected
    for entry in json.loads((folder / "mlperf_log_accuracy.json").read_text()):
        assert entry["token_count"] == len(expected[entry["qsl_idx"]])
        if scenario == "server":
            assert entry["token_data"] == entry["data"][:8]


def test_a_stopped_test_leaves_nothing_for_the_next(rig, expected):
    def stop_when(trace):
        return "enough" if trace.progress.issued else None

    stopped, _ = rig.run("offline", "performance", stop_when, samples=200)
    record, folder = rig.run("server", "performance")

    assert (stopped.status, stopped.passed) == ("stopped", False)
    assert record.passed
    samples = read_samples(folder)
    assert dict(zip(samples.qsl_index, samples.output_tokens, strict=True)) == {
        index: len(answer) for index, answer in expected.items()
    }
    assert record.figures.ttft_p99_ms > 0
    assert (folder / "replica_0.log").exists()
