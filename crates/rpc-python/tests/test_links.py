"""Which link is used, what it takes, and how it fails."""

import itertools
import os
import resource
import time
from pathlib import Path

import pytest
import tensor_rpc as rpc
import torch
from harness import FORK, echo, fork, group, identity, join, python, scale, write_script


def test_shared_memory_that_fails_on_first_use_gives_way_and_the_log_says_why(tmp_path, capfd):
    def work(rank):
        os.environ["TENSOR_RPC_LOG"] = "info"
        # Too little for a segment.
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (8 << 30),) * 2)
        join(rank, 2, (tmp_path / "store").as_uri())
        x = torch.rand(1 << 20)
        assert torch.equal(rpc.rpc_sync(1 - rank, identity, (x,)), x)
        assert rpc._get_current_rpc_agent().get_link(1 - rank) == "tcp"
        rpc.shutdown()

    fork(work, 2)
    logged = capfd.readouterr().err
    assert "using tcp, not shm" in logged and "TENSOR_RPC_SHARED_MEMORY_SIZE" in logged


@pytest.mark.parametrize("devices", ["", "cuda:0"])
def test_only_a_job_with_a_gpu_looks_for_the_driver(devices, tmp_path):
    script = """
        import os, sys
        sys.modules["torch"] = None
        import tensor_rpc as rpc

        try:
            rpc.init_rpc("w0", rank=0, world_size=1)
        except ValueError:
            sys.exit(os.environ["TENSOR_RPC_DEVICES"] == "")
        assert rpc.remote("w0", len, (bytes(1 << 20),)).to_here() == 1 << 20
        rpc.shutdown()
    """
    variables = {"TENSOR_RPC_STORE": (tmp_path / "s").as_uri(), "TENSOR_RPC_DEVICES": devices}
    searches = python(write_script(tmp_path, script), LD_DEBUG="libs", **variables).stderr
    assert ("libcuda" in searches) == bool(devices)


def test_a_cpu_job_leaves_torchs_cuda_alone(tmp_path):
    def work(rank):
        touches = []
        torch.cuda._lazy_init = lambda: touches.append(rank)
        join(rank, 2, (tmp_path / "store").as_uri())
        x = torch.ones(1 << 16)
        rref = rpc.remote(1 - rank, torch.neg, (x,))
        assert rref.rpc_async().abs().then(lambda it: it.wait()).wait().equal(x)
        rpc.shutdown()
        assert not touches

    fork(work, 2)


def test_many_peers_fit_a_low_limit_on_descriptors_and_past_it_both_directions_name_it(tmp_path):
    peers = scale(12, 100)
    barrier = FORK.Barrier(peers + 3)

    def limit_to(descriptors):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, most))

    def work(rank):
        join(rank, peers + 3, (tmp_path / "store").as_uri())
        if rank == 0:
            limit_to(len(list(Path("/proc/self/fd").iterdir())) + 2 * peers + 4)
            for peer in range(3, peers + 3):
                assert rpc.rpc_sync(peer, identity, (peer,)) == peer
            limit_to(len(list(Path("/proc/self/fd").iterdir())) + 100)
            files = []
            with pytest.raises(OSError, match="Too many"):
                while True:
                    files.append(os.dup(0))
            with pytest.raises(RuntimeError, match="ulimit -n"):
                echo(0)
        barrier.wait()
        if rank == 2:
            with pytest.raises(RuntimeError, match="ulimit -n"):
                rpc.rpc_sync("w0", int)
        barrier.wait()
        if rank == 0:
            assert rpc.rpc_sync(3, int) == 0
            limit_to(1024)
        barrier.wait()
        assert rpc.rpc_sync("w0", int) == 0
        rpc.shutdown()

    fork(work, peers + 3)


def round_trip(size):
    x, start = torch.ones(size, dtype=torch.uint8), time.monotonic()
    echo(x)
    return time.monotonic() - start


@group(link="tcp")
def test_no_size_falls_off_a_cliff():
    steps = {int(2 ** (step / 8)) + side for step in range(8, 21 * 8 + 1) for side in (0, 1)}
    for below, size in itertools.pairwise(sorted({*range(scale(64, 70 << 10)), *steps})):
        # The two sizes take turns, so that load on the machine slows both. A cliff allows no run.
        deadline, run = time.monotonic() + 20, 0
        while run < 2:
            usual, taken = round_trip(below), round_trip(size)
            # A delayed ACK takes 40 ms.
            run = run + 1 if taken < 2 * usual + 0.005 else 0
            assert run or time.monotonic() < deadline, f"{size} bytes: {taken} s, not {usual} s"
