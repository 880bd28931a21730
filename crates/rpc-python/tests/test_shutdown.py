"""Graceful shutdown serves until all are done, and waits for nothing else."""

import socket
import time

import pytest
import tensor_rpc as rpc
from functions import log, note
from harness import FORK, fork, free_port, group, identity, join, scale, sockets, until


def chain(left):
    note(left)
    if left:
        later = lambda _: (time.sleep(0.05), rpc.rpc_async("w0", chain, (left - 1,)))  # noqa: E731
        rpc.rpc_async("w1", time.sleep, (0.01,)).then(later)


def test_shutdown_waits_for_calls_that_callbacks_make(tmp_path):
    def work(rank):
        join(rank, 2, (tmp_path / "store").as_uri())
        if rank == 0:
            chain(5)
        rpc.shutdown()
        assert not rpc._is_current_rpc_agent_set()
        assert rank == 1 or log == [5, 4, 3, 2, 1, 0]

    fork(work, 2)


def test_a_shutdown_that_times_out_names_who_is_missing(tmp_path):
    def work(rank):
        join(rank, 2, (tmp_path / "store").as_uri())
        if rank == 0:
            with pytest.raises(RuntimeError, match="w1"):
                rpc.shutdown(timeout=0.2)
            assert not rpc._is_current_rpc_agent_set()
            (tmp_path / "done").touch()
        until((tmp_path / "done").exists)

    fork(work, 2)


@group(size=3, rpc_timeout=scale(0.3, 60))
def test_workers_in_shutdown_keep_serving_long_after_every_timeout():
    time.sleep(scale(1, 3600))
    for worker in "w1", "w2":
        assert rpc.rpc_sync(worker, identity, (1,), timeout=30) == 1


def test_a_client_that_sends_nothing_does_not_hold_shutdown_up():
    port, barrier = free_port(), FORK.Barrier(2)

    def work(rank):
        join(rank, 2, f"tcp://127.0.0.1:{port}")
        silent = [socket.create_connection(it.getsockname()) for it in sockets(listening=True)]
        # Rank 0 has the store's port too.
        assert len(silent) == 2 - rank
        barrier.wait()
        start = time.monotonic()
        rpc.shutdown()
        # A handshake is given up after 10 s.
        assert time.monotonic() - start < 8

    fork(work, 2)
