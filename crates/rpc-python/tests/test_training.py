"""DistributedOptimizer and RemoteModule."""

import io
import threading

import pytest
import tensor_rpc as rpc
import torch

# The first optimizer would import it in each worker, which takes seconds.
import torch._dynamo
from harness import group
from tensor_rpc import autograd
from tensor_rpc.nn import RemoteModule
from tensor_rpc.optim import DistributedOptimizer


def layer(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(3, 3, bias=False)


def step(modules, optimizer):
    with autograd.context() as context:
        autograd.backward(context, [modules[1](modules[0](torch.eye(3))).square().sum()])
        optimizer.step(context)


def weights(modules):
    return [module.get_module_rref().to_here().weight for module in modules]


@group(size=3)
def test_every_optimizer_steps_as_it_does_locally_and_resumes_from_its_state():
    names = {"SGD", "Adam", "Adafactor", "ASGD", "Muon", "NAdam", "RAdam"} & set(vars(torch.optim))
    for class_ in (getattr(torch.optim, name) for name in sorted(names)):
        model = torch.nn.Sequential(layer(1), layer(2))
        local = class_(model.parameters(), lr=0.1)
        modules = [RemoteModule(f"w{rank}", layer, (rank,)) for rank in (1, 2)]
        parameters = [rref for module in modules for rref in module.remote_parameters()]
        optimizer = DistributedOptimizer(class_, parameters, lr=0.1)
        for _ in range(3):
            local.zero_grad()
            model(torch.eye(3)).square().sum().backward()
            local.step()
            step(modules, optimizer)
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer = DistributedOptimizer(class_, parameters, lr=0.7)
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        torch.testing.assert_close(weights(modules), list(model.parameters()))
    with pytest.raises(ValueError, match=r"\['w1'\].*\['w1', 'w2'\]"):
        optimizer.load_state_dict({"w1": {}})


class Offset(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.nn.Parameter(torch.zeros(1000))

    def forward(self, x):
        # The product keeps the parameter for the backward pass.
        return (self.offset * x).sum()


def train(module, steps):
    optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=1)
    for _ in range(steps):
        with autograd.context() as context:
            autograd.backward(context, [module(torch.ones(1000, requires_grad=True))])
            optimizer.step(context)


@group(size=3)
def test_concurrent_trainers_lose_no_step():
    module = RemoteModule("w1", Offset)
    threads = [threading.Thread(target=train, args=(module, 20)) for _ in range(2)]
    for thread in threads:
        thread.start()
    torch.futures.wait_all([rpc.rpc_async(to, train, (module, 20)) for to in (0, 1, 2, 2)])
    for thread in threads:
        thread.join()
    assert module.get_module_rref().to_here().offset.unique().tolist() == [-120]


def is_training(module):
    return module.get_module_rref().to_here().training


@group(size=3)
def test_a_remote_module_is_a_module_wherever_it_is_sent():
    for place in "w1", " w1 / CPU\n", "rank:1/cpu":
        module = RemoteModule(place, layer, (1,))
        parent = rpc.rpc_sync("w2", torch.nn.Sequential, (module,))
        assert torch.equal(parent(torch.eye(3)), layer(1)(torch.eye(3)))
        assert parent.eval() is parent and not is_training(module)
        assert module.train() is module and is_training(module)
    with pytest.raises(ValueError, match="Could not parse"):
        RemoteModule("/cpu", layer)


@group()
def test_a_lone_trainers_graph_from_before_a_step_is_an_error():
    module = RemoteModule("w1", Offset)
    optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=1)
    with autograd.context() as context:
        first, second = (module(torch.ones(1000, requires_grad=True)) for _ in range(2))
        autograd.backward(context, [first])
        optimizer.step(context)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            autograd.backward(context, [second])
