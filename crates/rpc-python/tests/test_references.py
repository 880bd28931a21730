"""A value lives as long as its references, whatever becomes of their holders."""

import copy
import gc
import os
import pickle
import signal
import threading
from pathlib import Path

import pytest
import tensor_rpc as rpc
import torch
from functions import Tracked, alive, gate, log, note, note_after_gate, open_gate, read_log
from harness import echo, fork, group, identity, join, until

shelf = []
users_lock = threading.Lock()


def count_on(worker):
    return rpc.rpc_sync(worker, Tracked.count)


@group(size=3)
def test_a_value_lives_as_long_as_any_reference():
    holder = rpc.remote("w2", identity, ([rpc.remote("w1", Tracked)],))
    assert holder.to_here()[0].rpc_sync().layer(5) == 5
    assert count_on("w1") == 1
    del holder
    until(lambda: count_on("w1") == 0)


class Noisy:
    def __del__(self):
        note("dropping")
        with users_lock:
            note(rpc.remote("w1", identity, (rpc.RRef(3),)).to_here().local_value())


@group()
def test_a_destructor_may_take_a_users_lock_and_make_calls():
    with users_lock:
        rpc.rpc_sync("w1", type, (rpc.remote("w0", Noisy),))
        until(lambda: log == ["dropping"])
        assert echo(rpc.RRef(1)).local_value() == rpc.remote("w1", int, (1,)).to_here()
    until(lambda: log == ["dropping", 3])


def use(rref):
    return rref.rpc_sync().layer(5)


@group(size=3)
def test_a_value_that_is_not_yet_made_is_waited_for():
    rref = rpc.remote("w1", note_after_gate, ("made",))
    with pytest.raises(rpc.CallTimeoutError):
        rref.to_here(0.1)
    fetching = rpc.rpc_async("w2", rpc.PyRRef.to_here, (rref,))
    rpc.rpc_sync("w1", open_gate)
    assert fetching.wait() is None and rpc.rpc_sync("w1", read_log) == ["made"]


def shelve(rref):
    shelf.append(rref)


def order():
    shelve(rpc.remote("w1", Tracked))
    use(shelf[-1])


@group(size=3, loses="w2")
def test_a_holder_that_dies_lets_go_and_its_earlier_release_counts_once():
    released, passed = rpc.remote("w1", Tracked), rpc.remote("w1", Tracked)
    rpc.rpc_sync("w2", use, (released,))
    rpc.rpc_sync("w2", shelve, (passed,))
    rpc.rpc_sync("w2", order)
    del passed
    assert count_on("w1") == 3
    with pytest.raises(rpc.PeerDeadError):
        rpc.rpc_sync("w2", os._exit, (0,))
    until(lambda: count_on("w1") == 1)
    assert use(released) == 5
    del released
    until(lambda: count_on("w1") == 0)


def pass_and_die(to, waits):
    passing = rpc.rpc_async(to, shelve, (shelf.pop(),))
    if waits:
        passing.wait()
    os._exit(0)


def use_shelved():
    until(lambda: shelf)
    return use(shelf.pop())


@group(size=4, loses="w2")
def test_a_reference_outlives_its_forwarder():
    rpc.rpc_sync("w2", order)
    with pytest.raises(rpc.PeerDeadError):
        rpc.rpc_sync("w2", pass_and_die, ("w3", True))
    assert rpc.rpc_sync("w3", use_shelved) == 5
    until(lambda: count_on("w1") == 0)


def pid_of(worker):
    return rpc.rpc_sync(worker, os.getpid)


@group(size=4, loses="w2")
def test_a_value_that_was_freed_when_its_forwarder_died_in_mid_handoff_is_gone():
    rpc.rpc_sync("w2", order)
    slow = rpc.rpc_sync("w2", pid_of, ("w3",))
    os.kill(slow, signal.SIGSTOP)
    threads = Path(f"/proc/{slow}/task")
    until(lambda: all(") T " in it.read_text() for it in threads.glob("*/stat")))
    with pytest.raises(rpc.PeerDeadError):
        rpc.rpc_sync("w2", pass_and_die, ("w3", False))
    until(lambda: count_on("w1") == 0)
    os.kill(slow, signal.SIGCONT)
    with pytest.raises(RuntimeError, match="the value is gone"):
        rpc.rpc_sync("w3", use_shelved)


@group(variables={"TENSOR_RPC_MAX_MESSAGE_SIZE": "1MiB"})
def test_a_reference_that_is_not_sent_after_all_stays_pinned_nowhere():
    rrefs = [rpc.remote("w1", Tracked), rpc.RRef(Tracked())]
    assert use(rrefs[0]) == 5
    for save in pickle.dumps, copy.deepcopy:
        with pytest.raises(RuntimeError, match="only be pickled when using RPC"):
            save(rrefs)
    for rest, text in (users_lock, "cannot pickle"), (torch.ones(1 << 20), "over the limit"):
        with pytest.raises((TypeError, RuntimeError), match=text):
            echo((rrefs, rest))
        with pytest.raises((TypeError, RuntimeError), match=text):
            rpc.remote("w1", identity, ((rrefs, rest),)).to_here()
    del rrefs
    until(lambda: gc.collect() >= 0 and count_on("w0") == count_on("w1") == 0)


def new_list_after_gate():
    gate.wait()
    return []


@group(link="tcp")
def test_when_the_first_of_two_calls_on_a_value_is_given_up_the_second_runs():
    echo(0)
    rref = rpc.remote("w1", new_list_after_gate)
    # One ends while it is being sent, and one while it waits for the value.
    for entry, timeout in (torch.ones(16 << 20), 0.001), (1, 0.1):
        first = rref.rpc_async(timeout).append(entry)
        second = rref.rpc_async().append("second")
        with pytest.raises(rpc.CallTimeoutError):
            first.wait()
    rpc.rpc_sync("w1", open_gate)
    second.wait()
    until(lambda: [it for it in rref.to_here() if isinstance(it, str)] == ["second"] * 2)


def test_values_in_cycles_are_freed_at_shutdown_and_later_uses_fail(tmp_path):
    def work(rank):
        join(rank, 2, (tmp_path / "store").as_uri())
        if rank == 0:
            near, far = rpc.remote("w0", Tracked), rpc.remote("w1", Tracked)
            near.local_value().other = far
            far.rpc_sync().__getattr__("__setattr__")("other", near)
            assert count_on("w0") == count_on("w1") == 1
        rpc.shutdown()
        until(lambda: not alive)
        if rank == 0:
            for use in far.to_here, far.rpc_sync().layer, near.local_value:
                with pytest.raises(RuntimeError, match=r"deleted|shut down"):
                    use()
            del near, far, use
            gc.collect()

    fork(work, 2)
