"""The graphs that the installed vLLM chooses for its own gpt-oss experts, on a CPU that poses as a GPU.

`test_in_vllm.py` runs this file.
"""

import itertools
import json

import pytest
import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from harness.engines.protocol import EngineSpec
from harness.engines.vllm.front_end import configure
from harness.engines.vllm.options import engine_arguments
from harness.vllm_plugin import entry
from tests.vllm_plugin.gpt_oss_checks import CONFIG

STEP_TOKENS = 8192


def pose_as_cuda(monkeypatch, major):
    answers = {
        "is_cuda": True,
        "support_static_graph_mode": True,
        "get_device_capability": DeviceCapability(major, 0),
        "check_and_update_config": None,
    }
    for name, answer in answers.items():
        method = staticmethod(lambda *_, answer=answer, **__: answer)
        monkeypatch.setattr(type(current_platform), name, method)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.fixture
def graphs_with(tmp_path, monkeypatch):
    monkeypatch.setenv(entry.SWITCH, "1")
    entry.register()

    def graphs_with(major=9, quantized=True, plugin=None, **options):
        plugin = plugin or {}
        pose_as_cuda(monkeypatch, major)
        quantization = {"quantization_config": {"quant_method": "mxfp4"}} if quantized else {}
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | quantization))
        options = {"max_num_seqs": 768, "max_num_batched_tokens": STEP_TOKENS} | options
        spec = EngineSpec(
            name="vllm", model=str(tmp_path), options=options, plugin=plugin, context_tokens=512
        )
        _, config = configure(spec, engine_arguments(spec))
        return config.compilation_config

    return graphs_with


def test_every_step_has_a_graph_and_vllms_own_are_kept(graphs_with):
    own = graphs_with(moe_backend="marlin")
    graphs = graphs_with()

    own_sizes = own.prefill_cudagraph_capture_token_sizes
    sizes = graphs.prefill_cudagraph_capture_token_sizes
    assert (own_sizes[-1], sizes[-1]) == (1024, STEP_TOKENS)
    assert graphs.max_cudagraph_capture_size == STEP_TOKENS
    assert sizes[: len(own_sizes)] == own_sizes
    assert max(larger - smaller for smaller, larger in itertools.pairwise(sizes)) == 256
    assert graphs.decode_cudagraph_capture_request_sizes[-1] == 768
    assert (
        graphs.decode_cudagraph_capture_request_sizes == own.decode_cudagraph_capture_request_sizes
    )


@pytest.mark.parametrize(
    "options",
    [
        {"cudagraph_capture_sizes": [8, 500]},
        {"compilation_config": {"cudagraph_capture_sizes": [8, 500]}},
        {"compilation_config": {"prefill_cudagraph_capture_token_sizes": [8, 500]}},
    ],
)
def test_a_users_sizes_are_continued_to_the_largest_step(graphs_with, options):
    graphs = graphs_with(max_num_batched_tokens=1400, **options)
    expected = [8, 500, 512, 640, 768, 896, 1024, 1280, 1400]
    assert graphs.prefill_cudagraph_capture_token_sizes == expected


@pytest.mark.parametrize(
    ("options", "largest"),
    [
        ({"max_cudagraph_capture_size": 256}, 256),
        ({"compilation_config": {"max_cudagraph_capture_size": 256}}, 256),
        ({"compilation_config": {"max_prefill_cudagraph_capture_tokens": 2048}}, 2048),
        ({"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}, 768),
        ({"enforce_eager": True}, 0),
        ({"max_num_batched_tokens": 65536}, 16384),
        ({"major": 8}, 1024),
        ({"quantized": False}, 1024),
        ({"plugin": {"fusion": True}}, 512),
        ({"plugin": {"attention": True, "schedule": {}}, "kv_cache_dtype": "fp8"}, STEP_TOKENS),
    ],
)
def test_only_vllms_triton_experts_get_more_graphs_and_caps_hold(graphs_with, options, largest):
    assert graphs_with(**options).max_cudagraph_capture_size == largest
