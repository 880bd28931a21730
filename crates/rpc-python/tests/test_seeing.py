"""Calls in torch's profiler, in log lines and in traces."""

import ctypes
import json
import os
import subprocess
import time

import pytest
import tensor_rpc as rpc
import torch
from harness import group, identity, python, rust_program, until, write_script


def nap(seconds):
    time.sleep(seconds)


def ranges(profile):
    events = [event for event in profile.events() if event.name.startswith("rpc_")]
    return {event.name: event.time_range.elapsed_us() / 1e6 for event in events}


@group()
def test_calls_show_in_the_profiler_for_as_long_as_they_take():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rpc.rpc_sync("w1", nap, (0.05,))
        ended = []
        rpc.rpc_async(1, nap, (0.1,)).add_done_callback(ended.append)
        until(lambda: ended)
        value = rpc.remote("w1", identity, (torch.ones(2),))
        assert value.to_here().tolist() == [1, 1]
        assert value.rpc_sync().sum() == 2
        assert value.rpc_async().mean().wait() == 1
        assert value.remote().neg().to_here().tolist() == [-1, -1]
        with pytest.raises(TypeError):
            rpc.rpc_async("w1", len, (1,)).wait()
    seconds = ranges(profile)
    assert seconds["rpc_sync#nap(w0 -> w1)"] >= 0.05
    assert seconds["rpc_async#nap(w0 -> w1)"] >= 0.1
    others = "remote#identity", "sync#to_here", "sync#sum", "async#mean", "remote#neg", "async#len"
    assert {f"rpc_{name}(w0 -> w1)" for name in others} <= set(seconds)


@group(size=1)
def test_handlers_show_in_a_profile_of_all_threads():
    config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=config) as profile:
        rpc.rpc_sync("w0", nap, (0.05,))
    assert ranges(profile)["rpc_handler#nap"] >= 0.05


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


@group()
def test_status_names_a_call_that_holds_the_gil_and_a_worker_that_shuts_down():
    def server():
        command = [rust_program("../tensor-rpc"), "status", "--json"]
        groups = json.loads(subprocess.run(command, capture_output=True).stdout)["groups"]
        return next(workers[1] for workers in groups if workers[0].get("pid") == os.getpid())

    until(lambda: server()["is_shutting_down"])
    future = rpc.rpc_async("w1", hold_the_gil, (3,))
    stages = {call["function"]: call["stage"] for call in server()["calls"]}
    assert "test_seeing:hold_the_gil" in stages and not future.done()
    future.wait()


SCRIPT = """
    import functools, sys
    sys.modules["torch"] = None
    import numpy, tensor_rpc as rpc

    def outer(x):
        return rpc.rpc_sync("alone", functools.partial(int, "x"))

    options = rpc.TensorPipeRpcBackendOptions(init_method="file://" + sys.argv[1])
    rpc.init_rpc("alone", rank=0, world_size=1, rpc_backend_options=options)
    try:
        rpc.rpc_sync("alone", outer, (numpy.full(3, 987654321),))
    except ValueError:
        pass
    rpc.shutdown()
"""


def test_one_variable_logs_calls_by_their_python_names(tmp_path):
    script, folder = write_script(tmp_path, SCRIPT), tmp_path / "trace"
    assert "call{" not in python(script, tmp_path / "store").stderr
    text = python(
        script, tmp_path / "store", TENSOR_RPC_LOG="DEBUG", TENSOR_RPC_TRACE=folder
    ).stderr

    def has_line(*words):
        return any(all(word in line for word in words) for line in text.splitlines())

    assert has_line('call{worker="alone" to="alone" function="__main__:outer"', "i64[3], cpu"), text
    assert has_line('function="__main__:outer"', ":call{", 'function="partial"'), text
    assert has_line("serve{", 'function="partial"', "failed", "ValueError"), text
    assert "987654321" not in text
    (record,) = folder.iterdir()
    assert b"__main__:outer" in record.read_bytes()
