"""Where vLLM's replicas keep their compiled kernels."""

import os
from pathlib import Path

import pytest

from harness.engines.vllm.caches import cache_variables


@pytest.mark.slow
@pytest.mark.parametrize(
    "moved",
    [
        {},
        {"XDG_CACHE_HOME": "/scratch"},
        {"XDG_CACHE_HOME": "/scratch", "VLLM_CACHE_ROOT": "~/compiled"},
    ],
)
def test_every_cache_lies_in_vllms_own(vllm_installed, monkeypatch, moved):
    from vllm.envs import environment_variables

    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("VLLM_CACHE_ROOT", raising=False)
    for name, value in moved.items():
        monkeypatch.setenv(name, value)
    vllm_root = Path(environment_variables["VLLM_CACHE_ROOT"]())

    variables = cache_variables(moved)

    folders = [Path(value) for name, value in variables.items() if name.endswith("_DIR")]
    assert {folder.parent for folder in folders} == {vllm_root / "kernels"}
    assert len(set(folders)) == 4


def test_a_librarys_own_variable_wins(monkeypatch):
    from triton import knobs

    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv("TRITON_HOME", "/scratch/triton")
    monkeypatch.setenv("QUACK_CACHE_DIR", "/mine")

    variables = cache_variables(os.environ)

    assert variables["TRITON_CACHE_DIR"] == knobs.cache.dir
    assert "QUACK_CACHE_DIR" not in variables


def test_flash_attention_keeps_its_kernels_unless_the_user_has_said_not_to():
    switch = "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"

    assert cache_variables({})[switch] == "1"
    assert switch not in cache_variables({switch: "0"})
