"""Seeded damage to good files. Each reader must give a result or an InputError, and nothing else."""

import contextlib
import itertools
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness.base.errors import InputError
from harness.base.files import shipped_file
from harness.config.layers import Choices, resolve
from harness.data.dataset import read_dataset
from harness.data.lengths import read_lengths
from harness.logs.detail_log import read_detail_log
from harness.logs.verdict import judge
from harness.rules.benchmarks import load_rules
from tests.support import tokenrig

seeded = settings(
    derandomize=True, deadline=None, max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
PIECES = [b"", b"\n", b"\r", b",", b";", b":", b'"', b"[", b"]", b"{", b"}", b"-", b"&a", b"*a", b"!!", b"\xff", b"\0"]
PIECES += [b"\xef\xbb\xbf", b"null", b"true", b"nan", b"1e999", b"9" * 30, b"0", b"  ", b"? ", b"<<: "]
edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(PIECES)), min_size=1, max_size=3)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just([]) | st.just({})
numbers = itertools.count()

GOOD = {
    ".csv": (b'id,question,tok_input\n1,"Why, then?","[1, 2]"\n2,How?,"[3]"\n', read_dataset),
    ".jsonl": (b'{"question": "Why?", "tok_input": [1, 2]}\n{"question": "How?", "tok_input": [3]}\n', read_dataset),
    ".lengths": (b"prompt_tokens,generated_tokens\n10,20\n30,40\n", lambda name: read_lengths(Path(name))),
    ".yaml": (shipped_file("systems", "h200_x1").read_bytes(), lambda name: resolve(Choices(name), "server")),
}


def damaged(data, changes, suffix):
    for place, removed, inserted in changes:
        start = int(place * len(data))
        data = data[:start] + inserted + data[start + removed :]
    path = Path(f"{next(numbers)}{suffix}")
    path.write_bytes(data)
    return path


@pytest.fixture(scope="module")
def detail_log(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    tokenrig("run", "server", "--system", "instant", "--qps", 1000, "--samples", 500, "--out", out)
    return (out / "mlperf_log_detail.txt").read_bytes()


def judged(path):
    log, rules = read_detail_log(path), load_rules("v6.1")
    return judge(log, rules.limits_for("server"), held_to=(rules, "server")).findings


@pytest.mark.parametrize("suffix", GOOD)
@seeded
@given(changes=edits)
def test_a_damaged_file_is_read_or_refused_by_name(suffix, changes):
    data, read = GOOD[suffix]
    path = damaged(data, changes, suffix)
    try:
        assert read(str(path)) is not None
    except InputError as error:
        assert path.name in str(error)


@seeded
@given(changes=edits)
def test_a_damaged_detail_log_of_a_short_test_never_meets_the_rules(detail_log, changes):
    with contextlib.suppress(InputError):
        assert any(finding.severity == "error" for finding in judged(damaged(detail_log, changes, ".txt")))


@seeded
@given(values=st.lists(st.tuples(st.floats(0, 1, exclude_max=True), scalars), min_size=5, max_size=30))
def test_no_value_in_a_detail_log_breaks_its_judge(detail_log, values):
    records = [json.loads(line.partition(b":::MLLOG")[2]) for line in detail_log.splitlines()]
    for place, value in values:
        records[int(place * len(records))]["value"] = value
    text = "".join(f":::MLLOG {json.dumps(record)}\n" for record in records)
    assert any(finding.severity == "error" for finding in judged(damaged(text.encode(), [], ".txt")))
