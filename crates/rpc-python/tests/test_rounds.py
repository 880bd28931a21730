"""Barriers and gathering."""

import random
import time

import pytest
import tensor_rpc as rpc
from harness import FORK, fork, join

EVERYONE = ["w0", "w1", "w2", "w3"]


def test_repeated_rounds_with_random_delays_never_mix(tmp_path):
    reached = FORK.Array("i", 4)

    def work(rank):
        join(rank, 4, (tmp_path / "store").as_uri())
        rng = random.Random(rank)
        for step in range(1, 101):
            time.sleep(rng.choice([0, 0, 0, 0.002]))
            reached[rank] = step
            rpc.api._barrier(EVERYONE)
            assert min(reached) == step
            if rank >= 2 and step % 3 == 0:
                rpc.api._barrier(rng.sample(EVERYONE[2:], 2))
            assert rpc.api._all_gather((step, rank)) == {f"w{it}": (step, it) for it in range(4)}
        rpc.shutdown()

    fork(work, 4)


def test_a_timeout_names_who_is_missing_and_the_next_round_works(tmp_path):
    timed_out = FORK.Event()

    def work(rank):
        join(rank, 3, (tmp_path / "store").as_uri())
        if rank > 0:
            timed_out.wait()
        with pytest.raises(RuntimeError, match=r'without "w1".*"w2"'):
            rpc.api._all_gather("first", timeout=30 if rank else 0.2)
        timed_out.set()
        assert list(rpc.api._all_gather("second").values()) == ["second"] * 3
        rpc.shutdown()

    fork(work, 3)


def test_workers_that_join_one_by_one_gather_all_or_get_an_error(tmp_path):
    barrier = FORK.Barrier(4)

    def work(rank):
        for turn in range(4):
            if turn == rank:
                join(rank, None, (tmp_path / "store").as_uri())
                for gather in rpc.api._all_gather, rpc.api._barrier:
                    with pytest.raises(RuntimeError, match="name the workers"):
                        gather([])
            if turn == rank < 3:
                with pytest.raises(RuntimeError, match=f'no worker "w{rank + 1}"'):
                    rpc.api._all_gather(rank, EVERYONE)
            barrier.wait()
        assert rpc.api._all_gather(rank, EVERYONE) == {f"w{it}": it for it in range(4)}
        barrier.wait()

    fork(work, 4)
