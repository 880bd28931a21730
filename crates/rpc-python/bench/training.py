"""The cases that time whole training steps: forward, backward and the optimizer's step."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from case import Case, Step
from torch import nn
from torch.distributed import autograd, rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer

BATCH, WIDTH = 32, 64


def make_layer() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


def training(model: Callable[[], torch.Tensor], remote: list[Any]) -> Step:
    """Trains the remote modules and a local head."""
    head = nn.Linear(WIDTH, 1)
    parameters = [rref for module in remote for rref in module.remote_parameters()]
    parameters += [rpc.RRef(parameter) for parameter in head.parameters()]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=1e-5)

    def step() -> bool:
        with autograd.context() as context:
            loss = head(model()).square().mean()
            autograd.backward(context, [loss])
            optimizer.step(context)
            return bool(autograd.get_gradients(context)[head.weight].isfinite().all())

    return step


def remote_embedding() -> Step:
    table = RemoteModule("w1", nn.EmbeddingBag, (100_000, WIDTH), {"sparse": True})
    ids = torch.randint(100_000, (BATCH, 8))
    return training(lambda: table(ids), [table])


def layers(count: int) -> list[Any]:
    workers = itertools.islice(itertools.cycle(["w1", "w2"]), count)
    return [RemoteModule(worker, make_layer) for worker in workers]


def pipeline() -> Step:
    stages, x = layers(4), torch.rand(BATCH, WIDTH)
    return training(lambda: functools.reduce(lambda y, stage: stage(y), stages, x), stages)


def residual(depth: int) -> Step:
    blocks, x = layers(depth), torch.rand(BATCH, WIDTH)
    return training(lambda: functools.reduce(lambda y, block: y + block(y), blocks, x), blocks)


WORKERS = 3
CASES = {
    "remote_embedding": Case(remote_embedding),
    "pipeline": Case(pipeline),
    "residual_50": Case(lambda: residual(50)),
    "residual_100": Case(lambda: residual(100)),
}
