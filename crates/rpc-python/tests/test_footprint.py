"""Memory follows the calls in flight, and the size of a message has only the stated limit."""

import threading
import time
from pathlib import Path

import pytest
import tensor_rpc as rpc
import torch
from functions import gate, log, note, open_gate, read_log
from harness import echo, group, identity, resident_bytes, scale

LINKS = pytest.mark.parametrize("link", ["shm", "tcp"])
MIB, GIB = 1 << 20, 1 << 30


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


def peak_bytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def peaks():
    return torch.tensor([peak_bytes(), rpc.rpc_sync("w1", peak_bytes)])


def ten_megabytes():
    if not log:
        note(torch.ones(10_000_000, dtype=torch.uint8))
    return log[0]


@LINKS
@group()
def test_no_timer_keeps_a_finished_call(link):
    before = peaks()
    for _ in range(scale(50, 5000)):
        # Reading a byte of each page makes shared ones count as resident.
        assert rpc.rpc_sync("w1", ten_megabytes, timeout=3600)[::4096].all()
        assert rpc.rpc_async("w1", ten_megabytes, timeout=3600).wait()[::4096].all()
    assert (peaks() - before).max() < 150 * MIB


def digest_slowly(x):
    time.sleep(0.002)
    return int(x[::4096].sum())


SMALL_QUEUE = {"TENSOR_RPC_CALL_WINDOW": "8MiB", "TENSOR_RPC_CALL_QUEUE": "8MiB"}


@pytest.mark.parametrize(("link", "call"), [("shm", rpc.rpc_async), ("tcp", rpc.remote)])
@group(num_worker_threads=1, variables=scale(SMALL_QUEUE, {}), rpc_timeout=0)
def test_calls_that_pour_into_a_slow_handler_wait_and_take_bounded_memory(link, call):
    before, x, count = peaks(), torch.ones(MIB, dtype=torch.uint8), scale(200, 6000)
    results = [call("w1", digest_slowly, (x,)) for _ in range(count)]
    assert [it.to_here() if call is rpc.remote else it.wait() for it in results] == [256] * count
    assert (peaks() - before).max() < scale(80 * MIB, 3 * GIB)


def hold(_load):
    gate.wait()


@group(variables=SMALL_QUEUE)
def test_a_wait_for_room_ends_with_its_call_and_holds_up_no_small_one():
    echo(0)
    x = torch.ones(5 * MIB, dtype=torch.uint8)
    # Two fill the window, and the third leaves room in the queue.
    futures = [rpc.rpc_async("w1", hold, (x,)) for _ in range(3)]
    overflowing = rpc.rpc_async("w1", hold, (x,), timeout=0.1)
    with pytest.raises(rpc.CallTimeoutError, match="did not run"):
        overflowing.wait()
    threading.Timer(0.1, rpc.rpc_async, ("w1", open_gate)).start()
    futures.append(rpc.rpc_async("w1", hold, (x,)))
    torch.futures.wait_all(futures)


PERIOD = torch.arange(1, 252, dtype=torch.uint8)


def is_pattern(x, periods):
    return torch.equal(x.view(-1, len(PERIOD)), PERIOD.expand(periods, -1))


def pattern(periods):
    return PERIOD.repeat(periods)


@LINKS
@pytest.mark.parametrize("size", scale([40 * MIB], [2 * GIB, 4 * GIB]))
@group(rpc_timeout=0)
def test_tensors_across_2_and_4_gib_arrive(link, size):
    periods = size // len(PERIOD) + 1
    assert rpc.rpc_sync("w1", is_pattern, (pattern(periods), periods))
    assert is_pattern(rpc.rpc_sync("w1", pattern, (periods,)), periods)


@group(variables={"TENSOR_RPC_MAX_MESSAGE_SIZE": "1MiB"})
def test_a_message_just_over_the_limit_fails_where_it_was_made():
    limit = rf"10[45]\d\d\d\d bytes is over the limit of {MIB}.*TENSOR_RPC_MAX_MESSAGE_SIZE"
    for load in torch.ones(MIB + 1, dtype=torch.uint8), bytes(MIB + 1), "x" * (MIB + 1):
        with pytest.raises(RuntimeError, match=f"did not run.*{limit}"):
            rpc.rpc_sync("w1", note, (load,))
        assert len(echo(load[:-1024])) == MIB - 1023
    with pytest.raises(RuntimeError, match=f"may have run.*{limit}"):
        rpc.rpc_sync("w1", bytes, (MIB + 1,))
    assert rpc.rpc_sync("w1", read_log) == []
