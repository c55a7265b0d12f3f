import pytest
import yaml


@pytest.fixture
def small_system(tmp_path):
    """Eight sequences at a time, of ten steps of 10 ms: 80 samples a second at most. A full test is 600 samples."""
    rows = "".join(f'{{"question": "Question {number}?", "output": "Yes."}}\n' for number in range(600))
    (tmp_path / "rows.jsonl").write_text(rows)
    options = {"answer_tokens": 10, "max_num_seqs": 8, "max_num_batched_tokens": 512, "cost": {"overhead_ms": 10}}
    system = {
        "dataset": "rows.jsonl",
        "engine": {"name": "simulated", "options": options},
        "loadgen": {"ttft_limit_ms": 600, "tpot_limit_ms": 500},
    }
    (tmp_path / "rack é.yaml").write_text(yaml.safe_dump(system))
    return tmp_path / "rack é.yaml"
