"""Python and Rust workers in one group."""

import os
import subprocess

import numpy as np
import pytest
import tensor_rpc as rpc
import torch
from harness import fork, free_port, join, rust_program

SAMPLE = {
    "name": "é",
    "weight": 0.5,
    "tags": [-1, 1 << 40],
    "parent": None,
    "cells": {(1, 2): True},
    "values": torch.arange(6.0).reshape(2, 3).T,
}


@rpc.expose
def renamed(sample):
    return sample | {
        "name": "seen",
        "values": sample["values"].numpy()[::-1],
        "tags": (np.int8(3),),
    }


@rpc.expose(name="broken")
def divide(sample):
    return 1 / 0


@rpc.expose
@rpc.functions.async_execution
def later(sample):
    return rpc.rpc_async("rust", "echo_sample", (sample,))


def with_rust(test, rust_rank=1, link="shm"):
    def work(_):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE="2")
        os.environ.update(RANK=str(rust_rank), TENSOR_RPC_TRANSPORTS=link)
        rust = subprocess.Popen([rust_program("rust_test_worker")])
        try:
            join(1 - rust_rank, 2, "env://")
            test()
            rpc.shutdown()
            assert rust.wait() == 0
        finally:
            rust.kill()

    fork(work, 1)


def assert_is_sample(sample, expected):
    assert torch.equal(sample["values"], expected["values"])
    assert sample | {"values": 0} == expected | {"values": 0}


@pytest.mark.parametrize(("rust_rank", "link"), [(0, "shm"), (1, "tcp")])
def test_each_calls_the_other_by_name(rust_rank, link):
    def test():
        assert rpc.rpc_sync("rust", "nothing") is None
        assert_is_sample(rpc.rpc_async("rust", "echo_sample", (SAMPLE,)).wait(), SAMPLE)
        assert_is_sample(rpc.rpc_sync("rust", "call_back", ("later", SAMPLE)), SAMPLE)
        expected = SAMPLE | {"name": "seen", "values": SAMPLE["values"].flip(0), "tags": [3]}
        assert_is_sample(rpc.rpc_sync("rust", "call_back", ("renamed", SAMPLE)), expected)
        x = torch.nn.Parameter(torch.rand(1 << 20))
        a, b, is_shared = rpc.rpc_sync("rust", "echo_pair", (x, x))
        assert torch.equal(a, x) and torch.equal(b, x) and is_shared
        assert list(rpc.api._all_gather(0)) == [rpc.get_worker_info().name]

    with_rust(test, rust_rank, link)


def test_failures_cross_with_their_text():
    def test():
        for error, text, function, args in (
            (RuntimeError, "not today", "refuse", ()),
            (RuntimeError, "ZeroDivisionError", "call_back", ("broken", SAMPLE)),
            (RuntimeError, "unknown field.*extra", "echo_sample", (SAMPLE | {"extra": 1},)),
            (RuntimeError, "no such function", "absent", ()),
            (RuntimeError, "no such function", min, (1, 2)),
            (TypeError, "cannot carry this set", "nothing", ({1},)),
        ):
            with pytest.raises(error, match=text):
                rpc.rpc_sync("rust", function, args)

    with_rust(test)


def test_two_functions_cannot_have_one_name():
    with pytest.raises(ValueError, match="two functions are named"):
        rpc.expose(name="renamed")(divide)
