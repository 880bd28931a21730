"""How workers find each other."""

import os
import socket
import sys
from pathlib import Path

import pytest
import tensor_rpc as rpc
import torch
import torch.distributed as dist
from harness import FORK, fork, free_port, identity, join, python, until, write_script


def call_next(rank, size):
    assert rpc.rpc_sync((rank + 1) % size, rpc.get_worker_info).id == (rank + 1) % size


@pytest.mark.parametrize("first", ["rpc", "process group"])
@pytest.mark.parametrize("scheme", ["env", "tcp", "file"])
def test_rpc_shares_its_meeting_place_with_a_process_group_and_can_start_again(
    scheme, first, tmp_path
):
    port = free_port()
    url = {"env": "env://", "tcp": f"tcp://127.0.0.1:{port}", "file": (tmp_path / "s").as_uri()}[
        scheme
    ]

    def work(rank):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
        steps = [
            lambda: join(rank, 3, url),
            lambda: dist.init_process_group("gloo", url, rank=rank, world_size=3),
        ]
        for step in steps if first == "rpc" else reversed(steps):
            step()
        for _ in range(2):
            call_next(rank, 3)
            rpc.shutdown()
            join(rank, 3, url)
        dist.barrier()
        rpc.shutdown()

    fork(work, 3)


def test_a_rendezvous_handler_of_the_users_gives_the_store(tmp_path):
    def work(rank):
        def handler(url, **_):
            yield dist.FileStore(str(tmp_path / "store"), 2), rank, 2

        dist.register_rendezvous_handler("mine", handler)
        join(rank, 2, "mine://anything")
        call_next(rank, 2)
        rpc.shutdown()

    fork(work, 2)


def test_torchrun_gives_the_rank_the_size_and_the_store(tmp_path):
    script = """
        import os
        import tensor_rpc as rpc

        rpc.init_rpc("w" + os.environ["RANK"])
        print(rpc.rpc_sync(1 - rpc.get_worker_info().id, rpc.get_worker_info).name)
        rpc.shutdown()
    """
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    printed = python("-m", "torch.distributed.run", *launch, write_script(tmp_path, script)).stdout
    assert "w0" in printed and "w1" in printed


def test_members_of_a_dynamic_group_can_call_a_newcomer_once_it_has_joined(tmp_path):
    barrier = FORK.Barrier(2)

    def work(rank):
        url = (tmp_path / "store").as_uri()
        if rank == 0:
            join(0, None, url)
        for _ in range(3):
            barrier.wait()
            if rank == 1:
                join(1, None, url)
            barrier.wait()
            call_next(rank, 2)
            barrier.wait()
            if rank == 1:
                rpc.shutdown()

    fork(work, 2)


def listening():
    """The addresses of this process's listening TCP sockets."""
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        if entry.is_socket():
            with socket.socket(fileno=os.dup(int(entry.name))) as it:
                if it.family != socket.AF_UNIX and it.getsockopt(
                    socket.SOL_SOCKET, socket.SO_ACCEPTCONN
                ):
                    found.add(it.getsockname()[0])
    return found


@pytest.mark.parametrize("interface", ["", " lo\n"])
def test_a_loopback_group_listens_nowhere_else(interface):
    def work(rank):
        os.environ["TP_SOCKET_IFNAME"] = interface
        join(0, 1, f"tcp://127.0.0.1:{free_port()}", _transports=["ibv"], _channels=["any"])
        assert listening() == {"127.0.0.1"}

    fork(work, 1)


@pytest.mark.parametrize(
    ("url", "variables", "text"),
    [
        ("env://", {}, "MASTER_ADDR expected"),
        ("env://", {"MASTER_ADDR": "localhost", "MASTER_PORT": "x"}, "port must be a whole number"),
        ("tcp://127.0.0.1", {}, "port number missing"),
        ("file://", {}, "path missing"),
        ("file:///any", {"TP_SOCKET_IFNAME": "nonesuch0"}, "TP_SOCKET_IFNAME is 'nonesuch0'"),
    ],
)
def test_a_bad_setting_is_named(url, variables, text):
    def work(rank):
        os.environ.update(variables)
        with pytest.raises(ValueError, match=text):
            join(0, 1, url)

    fork(work, 1)


def test_a_device_map_with_no_gpu_fails_to_join(tmp_path):
    def work(rank):
        with pytest.raises(ValueError, match="cuda:0"):
            join(0, 1, (tmp_path / "store").as_uri(), device_maps={"w0": {0: 0}})

    fork(work, 1)


def test_a_worker_with_another_secret_is_refused():
    port, done = free_port(), FORK.Event()

    def work(rank):
        url = f"tcp://127.0.0.1:{port}"
        if rank == 2:
            until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            store = dist.TCPStore("127.0.0.1", port)
            store.wait(["tensor-rpc/job-secret"])
            os.environ["TENSOR_RPC_SECRET"] = "another"
            with pytest.raises(RuntimeError, match="different secret"):
                join(1, 2, url)
            done.set()
            sys.exit()
        if rank == 1:
            done.wait()
        join(rank, 2, url)
        assert torch.equal(rpc.rpc_sync(1 - rank, identity, (torch.ones(1),)), torch.ones(1))
        rpc.shutdown()

    fork(work, 3)
