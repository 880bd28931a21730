"""Trains a model that is split over three workers, and checks it against a run in one process.

The embedding table lives on "table", a hidden layer on "layer", and the head on "trainer". It
needs tqdm. Without the two lines for tensor_rpc, it runs on PyTorch's own RPC.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensor_rpc
import torch
from torch import Tensor, nn
from torch.distributed import autograd, rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer
from tqdm import tqdm

tensor_rpc.install()

WORKERS = ["trainer", "table", "layer"]
WORDS, WIDTH, STEPS, RATE = 200, 32, 300, 0.1


def make_table() -> nn.Module:
    torch.manual_seed(1)
    return nn.EmbeddingBag(WORDS, WIDTH, mode="mean", sparse=True)


def make_layer() -> nn.Module:
    torch.manual_seed(2)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU())


def make_head() -> nn.Module:
    torch.manual_seed(3)
    return nn.Linear(WIDTH, 2)


def batches() -> Iterator[tuple[Tensor, Tensor]]:
    """Bags of words that all come from one half of the vocabulary, and which half that is."""
    random = torch.Generator().manual_seed(4)
    for _ in range(STEPS):
        halves = torch.randint(2, (64,), generator=random)
        words = torch.randint(WORDS // 2, (64, 8), generator=random)
        yield words + halves[:, None] * (WORDS // 2), halves


def train_on_workers() -> list[float]:
    table, layer = RemoteModule("table", make_table), RemoteModule("layer", make_layer)
    head = make_head()
    parameters = [*table.remote_parameters(), *layer.remote_parameters()]
    parameters += [rpc.RRef(parameter) for parameter in head.parameters()]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=RATE)
    losses = []
    for words, halves in (progress := tqdm(batches(), total=STEPS, unit="step")):
        with autograd.context() as context:
            loss = nn.functional.cross_entropy(head(layer(table(words))), halves)
            autograd.backward(context, [loss])
            optimizer.step(context)
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def train_here() -> list[float]:
    model = nn.Sequential(make_table(), make_layer(), make_head())
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    losses = []
    for words, halves in batches():
        loss = nn.functional.cross_entropy(model(words), halves)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def work(rank: int, meeting: str) -> None:
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(init_method=meeting)
    rpc.init_rpc(WORKERS[rank], rank=rank, world_size=len(WORKERS), rpc_backend_options=options)
    losses = train_on_workers() if rank == 0 else []
    rpc.shutdown()
    if losses:
        gap = max(abs(a - b) for a, b in zip(losses, train_here(), strict=True))
        print(f"loss: {losses[0]:.3f} to {losses[-1]:.3f}; furthest from one process: {gap:.1e}")
        if gap > 1e-5:
            sys.exit("the losses differ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (Path(folder, "store").as_uri(),), len(WORKERS))
