import json
import sys
from types import SimpleNamespace

import pytest

from harness.base.errors import InputError
from harness.base.files import shipped_names
from harness.config.layers import Choices, resolve
from harness.config.plugin import PluginSettings
from harness.kernels.libraries import library_at
from harness.vllm_plugin.install import compilation_config, install

LLAMA = {"architectures": ["LlamaForCausalLM"], "hidden_size": 8192, "num_attention_heads": 64}


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Refusals come before anything of vLLM but its version is read."""

    def attempt(settings, version="0.26.0", config=None, **options):
        monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version, __spec__=True))
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        (tmp_path / "config.json").write_text(json.dumps({**LLAMA, **(config or {})}))
        options = {"model": str(tmp_path), "kv_cache_dtype": "fp8", "async_scheduling": True, **options}
        return install(settings, options), options

    return attempt


@pytest.mark.parametrize(
    ("settings", "circumstances", "message"),
    [
        ({"atention": True}, {}, "Did you mean attention"),
        ({"matmul": {"qkv": [[1, "triton"]]}}, {}, "needs fusion: true"),
        ({"fusion": True, "matmul": {"qkv": [[1, "fastest"]]}}, {}, "engine.plugin.matmul.qkv"),
        ({"fusion": True, "matmul": {"qkv": [[1, "triton"], [1, "blaslt"]]}}, {}, "must rise"),
        ({"attention": True, "graphs": "all"}, {}, "graphs is about"),
        ({"schedule": {"step_rows": []}}, {}, "step_rows"),
        ({"schedule": {"step_rows": [0]}}, {}, "step_rows"),
        ({"schedule": {}}, {"version": "0.11.2"}, "this is vLLM 0.11.2"),
        ({"schedule": {}}, {"max_num_batched_tokens": 512}, "above engine.options.max_num_batched_tokens"),
        ({"schedule": {}}, {"scheduler_cls": "mine.Scheduler"}, "scheduler_cls to be unset"),
        ({"attention": True}, {"version": "0.35.0"}, "on vLLM 0.26, and this is vLLM 0.35.0"),
        ({"attention": True}, {"kv_cache_dtype": "auto"}, "kv_cache_dtype to be fp8"),
        ({"fusion": True}, {"tensor_parallel_size": 2}, "tensor_parallel_size"),
        ({"fusion": True}, {"config": {"architectures": ["Qwen2ForCausalLM"]}}, "Qwen2ForCausalLM"),
        ({"attention": True}, {"config": {"head_dim": 96}}, "96 channels"),
        ({"attention": True}, {}, "sees no GPU"),
    ],
)
def test_refusals(attempt, settings, circumstances, message):
    with pytest.raises(InputError, match=message):
        attempt(settings, **circumstances)


def test_the_record_tells_what_is_on_and_off(attempt):
    record, options = attempt({"schedule": {"step_rows": [64, 256]}}, additional_config={"theirs": 1})
    assert record["schedule"]["step_rows"] == [64, 256]
    assert set(record["off"]) == {"attention", "fusion"}
    assert json.loads(json.dumps(record)) == record
    assert options["scheduler_cls"].endswith(".AsyncTiledScheduler")
    assert options["max_num_batched_tokens"] == 256
    assert options["additional_config"]["theirs"] == 1


@pytest.mark.parametrize(
    ("graphs", "mode", "sizes"), [("decode", "FULL_DECODE_ONLY", [8, 64]), ("all", "FULL", [8, 64, 1024])]
)
def test_graphs_for_every_step_cover_the_schedules_row_counts(graphs, mode, sizes):
    plugin = PluginSettings(fusion=True, graphs=graphs, schedule={"step_rows": [64, 1024]})
    config = compilation_config(plugin, {"cudagraph_capture_sizes": [8, 64]})
    assert (config["cudagraph_mode"], config["cudagraph_capture_sizes"]) == (mode, sizes)


@pytest.mark.parametrize(("rows", "library"), [(7, "cutlass"), (8, "triton"), (128, "triton"), (129, "blaslt")])
def test_a_library_holds_up_to_the_next_entry(rows, library):
    assert library_at(((8, "triton"), (129, "blaslt")), rows, "cutlass") == library


@pytest.mark.parametrize("scenario", ["offline", "server", "interactive"])
def test_shipped_systems_are_valid_and_leave_amd_stock(scenario):
    plugins = {
        name: PluginSettings.model_validate(resolve(Choices(name), scenario).engine.plugin)
        for name in shipped_names("systems")
    }
    assert plugins["h200_x1_tuned"].attention == (scenario != "interactive")
    assert not any(p.attention or p.fusion for name, p in plugins.items() if name.startswith("mi3"))
