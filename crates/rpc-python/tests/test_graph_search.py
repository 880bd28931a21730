"""Finding the graph of a backward pass: what its guess saves, and that a wrong one does no harm."""

import collections
import contextlib
import os
import signal
import threading
import weakref

import pytest
import tensor_rpc as rpc
import torch
from harness import echo, fork, group, identity, join, until
from tensor_rpc import autograd

runs = collections.Counter()
gate = threading.Event()


def count_questions():
    explore = autograd._pass.Pass.explore_sent
    autograd._pass.Pass.explore_sent = lambda *args: runs.update(["asked"]) or explore(*args)


def questions():
    return runs["asked"]


@group(size=3)
def test_a_chain_is_found_with_one_question_to_each_worker():
    for to in 1, 2:
        rpc.rpc_sync(to, count_questions)
    y = x = torch.tensor(1.0, requires_grad=True)
    with autograd.context() as context:
        for stage in range(6):
            y = rpc.rpc_sync(1 + stage % 2, torch.mul, (y, 2))
        autograd.backward(context, [y])
        assert autograd.get_gradients(context)[x] == 64
    assert [rpc.rpc_sync(to, questions) for to in (1, 2)] == [1, 1]


def first(x, _):
    return x * 2


@group()
def test_an_argument_that_the_result_ignores_takes_no_part():
    x = torch.tensor(3.0, requires_grad=True)
    with autograd.context():
        stale = echo(x)
    hooked = x.exp()
    hooked.register_hook(lambda _: runs.update(["ignored"]))
    for ignored in hooked, stale:
        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync("w1", first, (x, ignored))])
            assert autograd.get_gradients(context)[x] == 2
    assert runs["ignored"] == 0


@group()
def test_a_wrong_guess_is_made_once_and_keeps_no_graph_alive():
    rpc.rpc_sync("w1", count_questions)
    x, batches = torch.ones(2, requires_grad=True), weakref.WeakSet()
    with autograd.context() as context:
        for _ in range(5):
            batches.add(batch := torch.ones(2))
            loss = (rpc.rpc_sync("w1", first, (x, x * 3)) * batch).sum()
            autograd.backward(context, [loss], retain_graph=True)
        del batch, loss
        assert not batches and rpc.rpc_sync("w1", questions) == 5 + 1


@group(size=3)
def test_a_worker_whose_result_is_unused_is_not_asked():
    rpc.rpc_sync("w2", count_questions)
    x = torch.tensor(3.0, requires_grad=True)
    with autograd.context() as context:
        rpc.rpc_sync("w1", identity, (rpc.rpc_sync("w2", identity, (x,)),))
        autograd.backward(context, [echo(x) * 2])
    assert rpc.rpc_sync("w2", questions) == 0


def give_up(*_):
    raise RuntimeError("too slow")


def open_gate():
    gate.set()


def interrupt_when_asked(leader):
    def explore_sent(*_):
        os.kill(leader, signal.SIGUSR1)
        gate.wait()
        return []

    autograd._pass.Pass.explore_sent = explore_sent


@group()
def test_a_signal_handlers_exception_ends_the_search_for_the_graph():
    signal.signal(signal.SIGUSR1, give_up)
    rpc.rpc_sync("w1", interrupt_when_asked, (os.getpid(),))
    with autograd.context() as context, pytest.raises(RuntimeError, match="too slow"):
        autograd.backward(context, [echo(torch.ones((), requires_grad=True))])
    rpc.rpc_sync("w1", open_gate)


def test_a_dead_worker_whose_result_is_ignored_takes_no_part(tmp_path):
    def work(rank):
        join(rank, 3, (tmp_path / "store").as_uri())
        if rank == 0:
            x = torch.tensor(3.0, requires_grad=True)
            with autograd.context() as context:
                y = rpc.rpc_sync("w1", first, (x, rpc.rpc_sync("w2", identity, (x,))))
                with pytest.raises(RuntimeError, match="w2"):
                    rpc.rpc_sync("w2", os._exit, (0,))
                autograd.backward(context, [y])
                assert autograd.get_gradients(context)[x] == 2
        with pytest.raises(RuntimeError, match="without"):
            rpc.shutdown()

    fork(work, 3)


def test_a_worker_that_has_left_and_whose_result_is_ignored_takes_no_part(tmp_path):
    def has_left(leaver):
        with contextlib.suppress(rpc.PeerLeftError):
            return rpc.rpc_sync(leaver, open_gate)
        return True

    def work(rank):
        join(rank, None, (tmp_path / "store").as_uri())
        if rank == 0:
            until(lambda: len(rpc._agent.native.workers()) == 3)
            x, leaver = torch.tensor(3.0, requires_grad=True), rpc.get_worker_info("w2")
            with autograd.context() as context:
                y = rpc.rpc_sync("w1", first, (x, rpc.rpc_sync("w2", identity, (x,))))
                until(lambda: has_left(leaver))
                autograd.backward(context, [y])
                assert autograd.get_gradients(context)[x] == 2
            rpc.rpc_sync("w1", open_gate)
        else:
            gate.wait()
        rpc.shutdown()

    fork(work, 3)
