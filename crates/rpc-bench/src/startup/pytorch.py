"""PyTorch's side of the start-up cases: `store`, or `join WORKERS ROUNDS`."""

import multiprocessing
import os
import socket
import statistics
import sys
import time
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier

import torch.distributed as dist
from torch.distributed import rpc

HOST = "127.0.0.1"
PATIENCE = 300
# The fewer transports and channels TensorPipe has to set up, the sooner it starts.
SETTINGS = [(["uv"], ["basic"]), (["shm"], ["basic"])]


def host(listener: socket.socket) -> object:
    port = listener.getsockname()[1]
    return dist.TCPStore(HOST, port, None, True, master_listen_fd=listener.detach())


def store() -> None:
    """Prints the port of a server, which runs until the input ends."""
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    _server = host(listener)
    print(port, flush=True)
    sys.stdin.read()


def take_part(
    rank: int, size: int, rounds: int, cue: Barrier, spans: "SimpleQueue[tuple[float, float]]"
) -> None:
    for transports, channels in SETTINGS:
        options = rpc.TensorPipeRpcBackendOptions(
            num_worker_threads=1, _transports=transports, _channels=channels
        )
        for _ in range(rounds):
            cue.wait(PATIENCE)
            began = time.monotonic()
            rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=options)
            spans.put((began, time.monotonic()))
            cue.wait(PATIENCE)
            rpc.shutdown()


def join(size: int, rounds: int) -> None:
    """Prints the median seconds for a group to form, under the best settings.

    The store is up beforehand, as under torchrun, so that no worker backs off from a closed port.
    The processes stay from round to round, and each setting's first round only warms them up.
    """
    listener = socket.create_server((HOST, 0))
    os.environ.update(
        MASTER_ADDR=HOST,
        MASTER_PORT=str(listener.getsockname()[1]),
        TORCHELASTIC_USE_AGENT_STORE="True",
        TP_SOCKET_IFNAME="lo",
    )
    forks = multiprocessing.get_context("fork")
    cue = forks.Barrier(size + 1)
    spans: SimpleQueue[tuple[float, float]] = forks.SimpleQueue()
    workers = [
        forks.Process(target=take_part, args=(rank, size, rounds + 1, cue, spans), daemon=True)
        for rank in range(size)
    ]
    for worker in workers:
        worker.start()
    _server = host(listener)

    def time_round() -> float:
        cue.wait(PATIENCE)
        cue.wait(PATIENCE)
        starts, ends = zip(*(spans.get() for _ in workers), strict=True)
        return float(max(ends) - min(starts))

    times = [statistics.median([time_round() for _ in range(rounds + 1)][1:]) for _ in SETTINGS]
    for worker in workers:
        worker.join()
    print(min(times), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "store":
        store()
    else:
        join(int(sys.argv[2]), int(sys.argv[3]))
