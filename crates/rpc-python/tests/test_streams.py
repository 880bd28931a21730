"""Which CUDA streams wait for which, on a model of them: torch cannot use the stand-in driver."""

import types

import pytest
from tensor_rpc import _agent, _cuda, _futures


class Stream:
    """`behind` has the kernels that its next one would follow. An event is a copy of that."""

    def __init__(self, *kernels):
        self.behind = set(kernels)

    def record_event(self):
        return set(self.behind)

    def wait_event(self, event):
        self.behind |= event

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


@pytest.fixture
def cuda(monkeypatch):
    cuda = types.SimpleNamespace(current=None, current_stream=lambda _: cuda.current)
    monkeypatch.setattr(_cuda, "torch", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(_agent, "devices", ["cuda:0"])
    return cuda


def test_each_use_of_a_value_follows_its_making_and_the_earlier_uses(cuda):
    cuda.current = Stream("make")
    uses, earlier = _cuda.Uses(), {"make"}
    for kernel in "first", "second", "third":
        cuda.current = Stream()
        uses.join()
        assert cuda.current.behind == earlier
        cuda.current.behind.add(kernel)
        earlier.add(kernel)


@pytest.mark.parametrize("attach", ["then", "add_done_callback"])
def test_a_callback_follows_the_streams_of_whoever_attached_it(cuda, attach):
    future, seen = _futures.CallFuture([]), []
    future._has_devices = True
    cuda.current = Stream("launched")
    getattr(future, attach)(lambda _: seen.extend(cuda.current.behind))
    cuda.current = Stream()
    future.set_result(None)
    assert seen == ["launched"]
