"""Calls, futures, references and failures."""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
import sys
import threading
import time
import weakref

import pytest
import tensor_rpc as rpc
import torch
from harness import echo, fork, group, identity, join, resident_bytes, until

gate = threading.Event()
log = []


def open_gate():
    gate.set()


def note(entry):
    log.append(entry)


def read_log():
    return log


def note_after_gate(entry):
    gate.wait()
    log.append(entry)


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


def thread_count():
    return len(sys._current_frames())


def relay_to_gate(entry):
    rpc.rpc_sync("w2", note_after_gate, (entry,))
    return threading.get_ident()


@group(size=3, num_worker_threads=2)
def test_a_flood_of_waiting_handlers_queues_short_of_the_cap_on_threads():
    futures = [rpc.rpc_async("w1", relay_to_gate, (index,)) for index in range(1500)]
    # 128 of them may wait, and each of the two places may start one more.
    until(lambda: rpc._agent.native.ask("w1", thread_count, ()) > 128)
    rpc._agent.native.ask("w2", open_gate, ())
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
    rpc._agent.native.ask("w1", open_gate, ())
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


def fail(text):
    raise KeyError(text)


def fail_with_local_class():
    class Local(ValueError):
        pass

    raise Local("only here")


@group()
def test_an_exception_keeps_its_type_text_and_traceback():
    text = "naïve 数 \\n"
    for get in (
        lambda: rpc.rpc_sync("w1", fail, (text,)),
        lambda: rpc.rpc_async("w1", fail, (text,)).wait(),
        lambda: rpc.remote("w1", fail, (text,)).to_here(),
        lambda: rpc.remote("w1", fail, (text,)).rpc_sync().anything(),
    ):
        with pytest.raises(KeyError) as caught:
            get()
        assert all(part in caught.value.args[0] for part in (text, "name=w1", "in fail\n"))
    with pytest.raises(ValueError, match="Local: only here"):
        rpc.rpc_sync("w1", fail_with_local_class)
    with pytest.raises(RuntimeError, match="SystemExit"):
        rpc.rpc_sync("w1", exit_handler)


def exit_handler():
    raise SystemExit(3)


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
        rpc._agent.native.ask("w1", open_gate, ())
        for future in futures:
            future.wait()
    assert sorted(torch.futures.wait_all(chained)) == list(range(20))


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
        assert rank == 1 or log == [5, 4, 3, 2, 1, 0]

    fork(work, 2)


alive = weakref.WeakSet()


class Tracked:
    def __init__(self):
        alive.add(self)
        self.layer = torch.nn.Identity()

    @classmethod
    def count(cls):
        return len(alive)


@group(size=3)
def test_a_value_lives_as_long_as_any_reference():
    holder = rpc.remote("w2", identity, ([rpc.remote("w1", Tracked)],))
    assert holder.to_here()[0].rpc_sync().layer(5) == 5
    assert rpc.rpc_sync("w1", Tracked.count) == 1
    del holder
    until(lambda: rpc.rpc_sync("w1", Tracked.count) == 0)


def test_a_dead_peer_fails_calls_and_shutdown(tmp_path):
    def work(rank):
        join(rank, 3, (tmp_path / "store").as_uri())
        if rank == 0:
            rref, waiting = rpc.remote("w1", int), rpc.rpc_async("w1", note_after_gate, (0,))
            for get in lambda: rpc.rpc_sync("w1", os._exit, (0,)), waiting.wait, rref.to_here:
                with pytest.raises(RuntimeError, match="dead"):
                    get()
            assert rpc.rpc_sync("w2", identity, (1,)) == 1
        with pytest.raises(RuntimeError, match='without "w1"'):
            rpc.shutdown()
        assert not rpc._is_current_rpc_agent_set()

    fork(work, 3)


def test_a_shutdown_that_times_out_names_who_is_missing(tmp_path):
    def work(rank):
        join(rank, 2, (tmp_path / "store").as_uri())
        if rank == 0:
            with pytest.raises(RuntimeError, match="w1"):
                rpc.shutdown(timeout=0.2)
            (tmp_path / "done").touch()
        until((tmp_path / "done").exists)

    fork(work, 2)


@group()
def test_memory_stays_flat():
    x = torch.ones(3000)

    def traffic():
        for _ in range(1500):
            rpc.rpc_async("w1", identity, (echo(x),)).wait()
            rpc.remote("w1", identity, ({1: {x}},)).to_here()
        return resident_bytes(), rpc.rpc_sync("w1", resident_bytes)

    before, after = traffic(), traffic()
    # One tensor kept in each round would be 18 MB.
    assert all(late - early < 6e6 for early, late in zip(before, after, strict=True))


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
