"""What a caller learns of a failure."""

import os
import socket
import threading
import traceback

import pytest
import tensor_rpc as rpc
from functions import fail, note_after_gate, open_gate
from harness import group, identity, sockets


def fail_with_local_class():
    class Local(ValueError):
        pass

    raise Local("only here")


def exit_handler():
    raise SystemExit(3)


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


def nest(depth):
    if depth == 0:
        raise ValueError("at the bottom")
    rpc.rpc_sync(1 - rpc.get_worker_info().id, nest, (depth - 1,))


@group()
def test_an_error_from_deep_down_stays_short_and_keeps_its_cause():
    with pytest.raises(ValueError, match="ValueError: at the bottom") as caught:
        nest(100)
    assert len(str(caught.value)) < 20_000


class NeedsTwo(Exception):
    def __init__(self, sector, lock):
        super().__init__(f"sector {sector} is unreadable", lock)


class HasItsOwnText(Exception):
    def __init__(self, *_):
        super().__init__("sector 7 is unreadable")


class ShowsItsOwnText(Exception):
    def __str__(self):
        return "sector 7 is unreadable"


class HasNoRepr(ShowsItsOwnText):
    def __repr__(self):
        return self.nonesuch


def throw(class_):
    raise class_(7, threading.Lock())


@group()
def test_an_exception_that_cannot_be_rebuilt_still_shows_its_text_and_origin():
    for class_ in NeedsTwo, HasItsOwnText, ShowsItsOwnText, HasNoRepr:
        for call in rpc.rpc_sync, lambda *request: rpc.rpc_async(*request).wait():
            with pytest.raises(RuntimeError if class_ is NeedsTwo else class_) as caught:
                call("w1", throw, (class_,))
            shown = "".join(traceback.format_exception(caught.value))
            for part in class_.__name__, "sector 7 is unreadable", "name=w1", "in throw\n":
                assert part in shown


def cut_links():
    for link in sockets(listening=False):
        link.shutdown(socket.SHUT_RDWR)


def call_the_dead():
    rpc.rpc_sync("w2", int)


@pytest.mark.parametrize("call", [rpc.rpc_sync, lambda *it: rpc.rpc_async(*it).wait()])
@group(size=3, link="tcp", loses="w2")
def test_a_crash_a_cut_a_timeout_and_a_failing_handler_are_four_different_errors(call):
    def type_of(to, func, *args, timeout=-1):
        with pytest.raises(RuntimeError, match=to) as caught:
            call(to, func, args, None, timeout)
        return caught.type

    assert type_of("w2", os._exit, 0) is rpc.PeerDeadError
    assert type_of("w1", note_after_gate, 0, timeout=0.1) is rpc.CallTimeoutError
    # The worker that was called is alive, whatever its own calls have met.
    assert type_of("w1", call_the_dead) is RuntimeError
    assert type_of("w1", cut_links) is rpc.LinkBrokenError
    rpc.rpc_sync("w1", open_gate)


@group(size=3, loses="w1")
def test_a_dead_peer_fails_calls_and_shutdown():
    rref, waiting = rpc.remote("w1", int), rpc.rpc_async("w1", note_after_gate, (0,))
    for get in lambda: rpc.rpc_sync("w1", os._exit, (0,)), waiting.wait, rref.to_here:
        with pytest.raises(rpc.PeerDeadError, match="dead"):
            get()
    assert rpc.rpc_sync("w2", identity, (1,)) == 1
