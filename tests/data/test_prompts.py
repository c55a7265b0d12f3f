import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness.base.errors import InputError
from harness.data.checkpoint import find_checkpoint
from harness.data.dataset import read_dataset
from harness.data.prompts import load_tokenizer, prompts_for

STORED = [1, 1, 518, 25580, 29962, 29871]


def dataset(**row):
    Path("rows.jsonl").write_text(json.dumps(row))
    return read_dataset("rows.jsonl")


def checkpoint(name="model", scale=1.0, vocabulary=None):
    folder = Path(name)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 32000, "eos_token_id": 2}))
    save_file({"w": np.ones(100_000, np.float32), "w_scale": np.float32([scale])}, folder / "model.safetensors")
    if vocabulary:
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    return find_checkpoint(name)


def test_a_llama2_model_gets_the_stored_ids_untouched():
    llama2 = checkpoint(vocabulary={"▁[": 518, "INST": 25580, "▁": 29871})
    prompts = prompts_for(dataset(question="Why?", tok_input=STORED), llama2)
    assert (prompts.ids[0], prompts.note) == (STORED, None)


def test_another_vocabulary_of_the_same_size_is_not_llama2():
    other = checkpoint(vocabulary={"▁[": 5, "INST": 6, "▁": 7})
    with pytest.raises(InputError, match="only Llama 2 token ids"):
        prompts_for(dataset(tok_input=STORED), other)


def test_another_tokenizer_gets_its_chat_template_and_says_so(demo_model):
    model = find_checkpoint(str(demo_model))
    prompts = prompts_for(dataset(system_prompt="Be kind.", question="Why?", tok_input=STORED), model)
    assert load_tokenizer(model).decode(prompts.ids[0]) == (
        "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert "chat template" in prompts.note.message


def test_the_fingerprint_sees_one_changed_scale_and_not_the_folders_name():
    assert checkpoint("a").fingerprint == checkpoint("b").fingerprint != checkpoint("c", scale=2).fingerprint


def test_a_cut_off_shard_is_named():
    model = checkpoint()
    shard = model.folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"model\.safetensors is cut off: 10 bytes"):
        _ = model.fingerprint


@pytest.mark.parametrize("name", ["/no/such/model", "./model", "checkpoints/llama2-70b-fp8"])
def test_a_missing_folder_is_not_looked_for_on_the_hub(name):
    with pytest.raises(InputError, match="does not exist"):
        find_checkpoint(name)
