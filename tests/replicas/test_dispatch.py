import random

from hypothesis import given
from hypothesis import strategies as st

from harness.replicas.dispatch import Dispatcher, reorder


@given(
    st.lists(st.integers(1, 1024), max_size=60),
    st.integers(1, 20),
    st.sampled_from(["longest_first", "shortest_first"]),
)
def test_no_sample_leaves_its_copy_of_the_dataset(lengths, copy_size, order):
    positions = reorder(lengths, order, copy_size)
    for start in range(0, len(lengths), copy_size):
        copy = positions[start : start + copy_size]
        assert sorted(copy) == list(range(start, min(start + copy_size, len(lengths))))
        assert [lengths[p] for p in copy] == sorted(
            lengths[start : start + copy_size], reverse=order == "longest_first"
        )


def test_server_sends_everything_at_once_to_the_least_loaded():
    dispatcher = Dispatcher(3, backlog_tokens=None)
    for sample in range(300):
        dispatcher.add(sample, 100)
    assert [len(samples) for samples in dispatcher.assign().values()] == [100, 100, 100]

    dispatcher.finished(2)
    dispatcher.add(300, 100)
    assert dispatcher.assign() == {2: [300]}


def test_an_offline_replica_gets_more_only_as_it_starts_what_it_has():
    dispatcher = Dispatcher(2, backlog_tokens=2000)
    for sample in range(1000):
        dispatcher.add(sample, 100)
    assert [len(samples) for samples in dispatcher.assign().values()] == [20, 20]
    assert dispatcher.assign() == {}

    for _ in range(5):
        dispatcher.started(1, 100)
    assert dispatcher.assign() == {1: [40, 41, 42, 43, 44]}


def test_a_stuck_replica_is_left_with_little_of_a_short_run():
    dispatcher = Dispatcher(4, backlog_tokens=10**6)
    lengths = [random.Random(sample).randint(50, 500) for sample in range(2000)]
    for sample, length in enumerate(lengths):
        dispatcher.add(sample, length)
    sent = []
    while assigned := dispatcher.assign():
        for replica, samples in assigned.items():
            sent += samples
            for sample in samples if replica else []:
                dispatcher.started(replica, lengths[sample])
    assert sorted(sent) == list(range(2000))
    assert dispatcher.outstanding[0] < 2000 / 6
