"""How workers find each other."""

import contextlib
import os
import socket
import sys
import threading
import time

import pytest
import tensor_rpc as rpc
import torch
import torch.distributed as dist
from harness import FORK, fork, free_port, identity, join, python, sockets, until, write_script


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


@pytest.mark.parametrize("interface", ["", " lo\n"])
def test_a_loopback_group_listens_nowhere_else(interface):
    def work(rank):
        os.environ["TP_SOCKET_IFNAME"] = interface
        join(0, 1, f"tcp://127.0.0.1:{free_port()}", _transports=["ibv"], _channels=["any"])
        assert {it.getsockname()[0] for it in sockets(listening=True)} == {"127.0.0.1"}

    fork(work, 1)


@pytest.mark.parametrize(
    ("url", "variables", "text"),
    [
        ("env://", {}, "MASTER_ADDR expected"),
        ("env://", {"MASTER_ADDR": "localhost", "MASTER_PORT": "x"}, "port must be a whole number"),
        ("tcp://127.0.0.1", {}, "port number missing"),
        ("file://", {}, "path missing"),
        ("file://tmp/store", {}, "third slash"),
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


def test_sixty_four_workers_with_one_handler_thread_start_at_once_and_all_join():
    port, barrier = free_port(), FORK.Barrier(64)

    def work(rank):
        barrier.wait()
        join(rank, 64, f"tcp://127.0.0.1:{port}", num_worker_threads=1)
        call_next(rank, 64)
        rpc.shutdown()

    fork(work, 64)


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ([("host", 0, 3), ("twin", 1, 3), ("twin", 2, 3)], ["twin", "id 1", "id 2"]),
        ([("host", 0, 3), ("left", 1, 3), ("right", 1, 3)], ["left", "right"]),
        ([("host", 0, 2), ("guest", 1, 3)], ["host", "guest", "2", "3"]),
    ],
)
def test_a_clash_of_name_rank_or_size_fails_every_worker_and_names_both(claims, words):
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{free_port()}")

    def work(index):
        name, rank, size = claims[index]
        start = time.monotonic()
        with pytest.raises(RuntimeError) as caught:
            rpc.init_rpc(name, rank=rank, world_size=size, rpc_backend_options=options)
        assert all(word in str(caught.value) for word in words), caught.value
        assert time.monotonic() - start < 30

    fork(work, len(claims))


def test_a_file_store_outlives_a_worker_and_its_deletion_fails_only_those_that_need_it(tmp_path):
    url, file, barrier = (tmp_path / "s").as_uri(), tmp_path / "s.tensor-rpc", FORK.Barrier(3)

    def work(rank):
        if rank < 2:
            join(rank, None, url)
        barrier.wait()
        if rank == 1:
            rpc.shutdown()
        barrier.wait()
        if rank == 2:
            join(2, None, url)
            file.unlink()
            assert rpc.rpc_sync("w0", identity, (1,)) == 1
        barrier.wait()

    def wait_in_vain(_):
        delete = lambda: (until(lambda: file.exists() and file.stat().st_size > 200), file.unlink())  # noqa: E731
        threading.Thread(target=delete).start()
        with pytest.raises(RuntimeError, match=r"s\.tensor-rpc.*deleted"):
            join(0, 2, url)

    fork(work, 3)
    fork(wait_in_vain, 1)


def connect(port):
    connections = []

    def attempt():
        with contextlib.suppress(ConnectionRefusedError):
            connections.append(socket.create_connection(("127.0.0.1", port), 30))
        return connections

    until(attempt)
    return connections[0]


def relay_slowly(listener, port):
    """Passes one connection on, and holds back each piece that it sends."""

    def copy(source, sink, delay):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                time.sleep(delay)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    near, far = listener.accept()[0], connect(port)
    threading.Thread(target=copy, args=(far, near, 0), daemon=True).start()
    copy(near, far, 0.05)


def test_rank_0_may_exit_at_once_while_a_slow_worker_still_reads_its_store():
    ports = [free_port()]

    def work(rank):
        if rank == 1:
            listener = socket.create_server(("127.0.0.1", 0))
            ports.append(listener.getsockname()[1])
            threading.Thread(target=relay_slowly, args=(listener, ports[0]), daemon=True).start()
        join(rank, 2, f"tcp://127.0.0.1:{ports[rank]}")
        assert rpc.get_worker_info("w0").id == 0
        rpc.shutdown(graceful=False)

    fork(work, 2)


def test_junk_at_the_stores_port_keeps_no_worker_out():
    port = free_port()
    http = b"GET / HTTP/1.1\r\nHost: store\r\n\r\n"
    # PyTorch's greeting, and then a request to set a key of this length.
    huge = b"\x00\xce\xf7\x85\x3c\x01" + (1 << 62).to_bytes(8, "little")

    def work(rank):
        # The server is PyTorch's, which may wait for more. So the connections stay open.
        strangers = {connect(port): junk for junk in (http, huge) if rank == 1}
        for stranger, junk in strangers.items():
            stranger.sendall(junk)
        join(rank, 2, f"tcp://127.0.0.1:{port}")
        call_next(rank, 2)
        rpc.shutdown()

    fork(work, 2)
