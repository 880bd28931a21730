"""Calls, their nesting and timeouts, and futures."""

import asyncio
import concurrent.futures
import contextlib
import gc
import sys
import threading
import time

import pytest
import tensor_rpc as rpc
import torch
from functions import Tracked, alive, fail, gate, log, note, note_after_gate, open_gate, read_log
from harness import echo, group, identity, until


def bounce(depth, how):
    if depth == 0:
        return 0
    to, args = 1 - rpc.get_worker_info().id, (depth - 1, how)
    if how == "sync":
        return 1 + rpc.rpc_sync(to, bounce, args)
    if how == "wait_all":
        return 1 + torch.futures.wait_all([rpc.rpc_async(to, bounce, args)])[0]
    if how == "remote":
        return 1 + rpc.remote(to, bounce, args).to_here()
    result = concurrent.futures.Future()
    rpc.rpc_async(to, bounce, args).then(lambda future: result.set_result(future.wait()))
    return 1 + result.result()


@pytest.mark.parametrize("how", ["sync", "wait_all", "remote", "callback"])
@group(num_worker_threads=1)
def test_nested_calls_never_exhaust_the_pool(how):
    assert bounce(40, how) == 40


@pytest.mark.parametrize("how", ["sync", "remote"])
@group(num_worker_threads=2)
def test_a_thousand_concurrent_round_trips_finish_on_two_threads(how):
    futures = [rpc.rpc_async("w1", bounce, (2, how)) for _ in range(1000)]
    assert torch.futures.wait_all(futures) == [2] * 1000


def thread_count():
    return len(sys._current_frames())


def relay_to_gate(entry):
    rpc.rpc_sync("w2", note_after_gate, (entry,))
    return threading.get_ident()


@group(size=3, num_worker_threads=2)
def test_a_flood_of_waiting_handlers_queues_short_of_the_cap_on_threads():
    futures = [rpc.rpc_async("w1", relay_to_gate, (index,)) for index in range(1500)]
    # 128 of them may wait, and each of the two places may start one more.
    until(lambda: rpc._agent.native.order("w1", thread_count, ()).wait() > 128)
    rpc._agent.native.order("w2", open_gate, ()).wait()
    assert len({future.wait() for future in futures}) < 1000
    assert sorted(rpc.rpc_sync("w2", read_log)) == list(range(1500))


def overlap(barrier=threading.Barrier(5)):  # noqa: B008
    return barrier.wait(20)


@group(num_worker_threads=5)
def test_num_worker_threads_handlers_run_at_once():
    for _ in range(100):
        echo(0)
    assert {it.wait() for it in [rpc.rpc_async("w1", overlap) for _ in range(5)]} == set(range(5))


@group(num_worker_threads=1)
def test_a_call_that_times_out_still_runs():
    futures = [rpc.rpc_async("w1", note_after_gate, (0,), timeout=0)]
    with pytest.raises(RuntimeError, match=r"RPC ran for more than .*300 ms.* note on"):
        rpc.rpc_sync("w1", note, (1,), timeout=0.3)
    rpc._agent.native.order("w1", open_gate, ()).wait()
    futures[0].wait()
    assert rpc.rpc_sync("w1", read_log) == [0, 1]


def outlast_caller():
    rpc.rpc_sync("w0", note_after_gate, ("nested",))
    rpc.rpc_sync("w0", note, ("after",))


@group()
def test_a_handler_inherits_no_deadline():
    with pytest.raises(RuntimeError, match="RPC ran for more than"):
        rpc.rpc_sync("w1", outlast_caller, timeout=0.3)
    gate.set()
    until(lambda: log == ["nested", "after"])


@group()
def test_bad_calls_name_their_fault():
    for error, text, call in (
        (RuntimeError, "could not find destination 'nobody'", lambda: rpc.rpc_async("nobody", min)),
        (ValueError, "timeout cannot be -2", lambda: rpc.rpc_sync("w1", min, timeout=-2)),
        (TypeError, "callable", lambda: rpc.rpc_sync("w1", 7)),
        (TypeError, "not iterable", lambda: rpc.rpc_sync("w1", min, 7)),
        (RuntimeError, "no such function", lambda: rpc.rpc_sync("w1", "unknown")),
    ):
        with pytest.raises(error, match=text):
            call()
    assert rpc.rpc_sync(1, max, [1, 2], {"key": abs}) == 2


@group()
def test_futures_are_torchs_and_can_be_awaited():
    async def main():
        first = rpc.rpc_async("w1", note_after_gate, (0,))
        assert isinstance(first, torch.futures.Future)
        waiter = asyncio.ensure_future(first)
        chained = rpc.rpc_async("w1", identity, (1,)).then(lambda future: future.wait() + 1)
        assert await chained == 2 and not waiter.done()
        await asyncio.gather(waiter, rpc.rpc_async("w1", open_gate))
        with pytest.raises(KeyError):
            await rpc.rpc_async("w1", fail, ("",))

    asyncio.run(main())


@group()
def test_callbacks_may_block_and_never_run_on_a_waiter():
    barrier, lock = threading.Barrier(20), threading.Lock()

    def callback(_):
        with lock:
            pass
        return barrier.wait(20)

    with lock:
        futures = [rpc.rpc_async("w1", note_after_gate, (0,)) for _ in range(20)]
        chained = [future.then(callback) for future in futures]
        rpc._agent.native.order("w1", open_gate, ()).wait()
        for future in futures:
            future.wait()
    assert sorted(torch.futures.wait_all(chained)) == list(range(20))


@group()
def test_a_failed_future_keeps_none_of_its_waiters_frames():
    def wait_in_vain(read):
        local, future = Tracked(), rpc.rpc_async("w1", fail, ("",))
        with contextlib.suppress(KeyError):
            read(future)
        return local

    for read in (
        lambda future: future.wait(),
        lambda future: torch.futures.wait_all([future]),
        lambda future: (future.then(id).wait(), future.value()),
        lambda future: asyncio.run(asyncio.wait_for(future, 20)),
    ):
        wait_in_vain(read)
    until(lambda: gc.collect() >= 0 and not alive)


@group()
def test_wait_all_raises_at_the_first_failure():
    futures = [rpc.rpc_async("w1", note_after_gate, (0,)), rpc.rpc_async("w1", fail, ("",))]
    with pytest.raises(KeyError):
        torch.futures.wait_all(futures)
    rpc.rpc_sync("w1", open_gate)


def fetch(rref):
    return rref.local_value()


@group()
def test_a_value_that_is_made_late_fails_only_its_makers_later_uses():
    echo(0)
    rref = rpc.remote("w1", note_after_gate, (0,), timeout=0.5)
    early, elsewhere = rref._get_type(blocking=False), rpc.rpc_async("w1", fetch, (rref,))
    with pytest.raises(RuntimeError, match="RPC ran for more than"):
        rref._get_future().wait()
    rpc.rpc_sync("w1", open_gate)
    assert early.wait() is type(None) and elsewhere.wait() is None
    with pytest.raises(RuntimeError, match="RRef creation"):
        rref.to_here()


def call_from_callback():
    again = lambda _: rpc.rpc_sync("w1", identity, (1,))  # noqa: E731
    return rpc.rpc_async("w0", time.sleep, (0.01,)).then(again).wait()


@group(rpc_timeout=20)
def test_a_callbacks_calls_count_as_nested():
    futures = [rpc.rpc_async("w1", call_from_callback) for _ in range(400)]
    assert sum(torch.futures.wait_all(futures)) == 400
