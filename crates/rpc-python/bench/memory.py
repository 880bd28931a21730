"""Prints the resident memory of a caller and a callee, over a million calls and 10,000 steps."""

import os
import tempfile
from pathlib import Path

import tensor_rpc as rpc
import torch
from calls import identity
from tensor_rpc import autograd
from tensor_rpc.nn import RemoteModule
from tensor_rpc.optim import DistributedOptimizer


def mebibytes() -> int:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") >> 20


def report(after: str) -> None:
    print(f"| {after} | {mebibytes()} | {rpc.rpc_sync('w1', mebibytes)} |", flush=True)


def call() -> None:
    x = torch.ones(64)
    for calls in range(125, 1_000_001, 125):
        for _ in range(50):
            rpc.rpc_sync("w1", identity, (x,))
        torch.futures.wait_all([rpc.rpc_async("w1", identity, (i,)) for i in range(74)])
        rpc.remote("w1", identity, (x,))
        if calls in (100_000, 1_000_000):
            report(f"{calls:,} calls")


def train() -> None:
    layer = RemoteModule("w1", torch.nn.Linear, (8, 8))
    optimizer = DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=1e-3)
    for step in range(1, 10_001):
        with autograd.context() as context:
            autograd.backward(context, [layer(torch.ones(8, requires_grad=True)).square().sum()])
            optimizer.step(context)
        if step in (1_000, 10_000):
            report(f"{step:,} steps")


def work(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(init_method=store)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        print("| after | caller | callee |\n| --- | ---: | ---: |")
        call()
        train()
    rpc.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (Path(folder, "store").as_uri(),), 2)
