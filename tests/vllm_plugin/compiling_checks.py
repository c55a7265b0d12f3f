"""The installed vLLM's engine, with Triton made to say that it compiles in some steps.

`test_in_vllm.py` runs this file.
"""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

from triton import knobs

from harness.engines.protocol import EngineSpec, Finished, Request
from harness.engines.vllm.engine import VllmEngine
from tests.vllm_plugin.model_checks import CONFIG


def answer(engine, qsl_index, compile_s):
    engine.add(Request(0, [3, 4, 5], 2, qsl_index))
    times = SimpleNamespace(total=compile_s * 1e6)
    knobs.compilation.listener(metadata={"name": "topk"}, times=times, cache_hit=False)
    while not any(isinstance(event, Finished) for event in engine.step()):
        pass


def findings_of_two_tests(folder):
    options = {
        "kv_cache_memory_bytes": 1 << 20,
        "enforce_eager": True,
        "distributed_executor_backend": "uni",
        "max_num_batched_tokens": 64,
        "max_num_seqs": 4,
    }
    engine = VllmEngine(
        EngineSpec(
            name="vllm", model=str(folder), options=options, context_tokens=64, random_weights=True
        )
    )
    answer(engine, qsl_index=None, compile_s=100)
    answer(engine, qsl_index=0, compile_s=3)
    answer(engine, qsl_index=1, compile_s=4)
    first = engine.review().findings
    answer(engine, qsl_index=0, compile_s=0)
    return first, engine.review().findings


def test_a_test_is_charged_with_neither_the_warm_ups_compiling_nor_an_earlier_tests(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("gc.collect", lambda *_: 0)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        (finding,), second = pool.submit(findings_of_two_tests, tmp_path).result(timeout=300)

    assert finding.rule == "compiled-in-test"
    assert "for 7 s" in finding.message
    assert second == ()
