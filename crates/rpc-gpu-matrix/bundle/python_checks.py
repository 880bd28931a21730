"""Checks the Python package with CUDA tensors, between two processes on one GPU.

With `--device cpu` it makes the same calls with no GPU, which checks only this script.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensor_rpc as rpc
import torch
from tensor_rpc import autograd
from tensor_rpc.nn import RemoteModule
from tensor_rpc.optim import DistributedOptimizer

CHECKS: list[Callable[[str], None]] = []
check = CHECKS.append


def expect(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected)


def identity(x: Any) -> Any:
    return x


def slowly(x: Any) -> Any:
    """Adds 1, about 25 ms later on the current stream."""
    if x.is_cuda:
        torch.cuda._sleep(50_000_000)
    return x + 1


@contextlib.contextmanager
def side_stream(device: str) -> Iterator[None]:
    if device != "cpu":
        torch.cuda.synchronize()
    with torch.cuda.stream(None if device == "cpu" else torch.cuda.Stream()):
        yield


@check
def shapes_dtypes_and_views(device: str) -> None:
    grid = torch.rand(700, 900, device=device)
    values = [grid, grid.T, grid[5:9, ::3], grid[:0], grid[0, 0], grid.bfloat16(), grid > 0.5]
    values += [grid[:4, :4].to_sparse(), grid.cpu()]
    for to in "callee", "caller":
        for sent in *values, values:
            expect(rpc.rpc_sync(to, identity, (sent,)), sent)


@check
def a_call_follows_the_callers_and_the_handlers_streams(device: str) -> None:
    with side_stream(device):
        x = torch.zeros(1 << 20, device=device)
        expect(rpc.rpc_sync("callee", slowly, (slowly(x),)), x + 2)


@check
def a_tensor_is_sent_as_it_was(device: str) -> None:
    with side_stream(device):
        x, futures = torch.zeros(1 << 22, device=device), []
        for _ in range(20):
            futures.append(rpc.rpc_async("callee", identity, (x,)))
            x += 1
        for step, future in enumerate(futures):
            expect(future.wait(), torch.full_like(x, step))


@check
def callbacks_follow_their_futures(device: str) -> None:
    x = torch.zeros(1000, device=device)
    chained = rpc.rpc_async("callee", slowly, (x,)).then(lambda future: slowly(future.value()))
    expect(chained.wait(), x + 2)


@rpc.functions.async_execution
def relay(x: Any) -> Any:
    return rpc.rpc_async("callee", slowly, (slowly(x),))


@check
def an_async_function_nests(device: str) -> None:
    x = torch.zeros(1000, device=device)
    expect(rpc.rpc_sync("caller", relay, (x,)), x + 2)


def fetch(rref: Any) -> Any:
    return rref.local_value() + 0


@check
def a_reference_is_to_the_finished_value(device: str) -> None:
    x = torch.zeros(1000, device=device)
    expect(rpc.remote("callee", slowly, (x,)).to_here(), x + 1)
    with side_stream(device):
        rref = rpc.RRef(slowly(x))
    expect(rpc.rpc_sync("caller", fetch, (rref,)), x + 1)


class Register:
    def __init__(self, device: str) -> None:
        self.x = torch.zeros(1000, device=device)

    def increment(self) -> None:
        self.x.copy_(slowly(self.x))

    def double(self) -> Any:
        return self.x.mul_(2)


@check
def changes_to_a_value_take_effect_in_turn(device: str) -> None:
    register = rpc.remote("callee", Register, (device,)).rpc_sync()
    register.increment()
    expect(register.double(), torch.full((1000,), 2.0, device=device))


@rpc.functions.async_execution
def resume_after_a_call(x: Any) -> Any:
    launched = slowly(x)
    return rpc.rpc_async("caller", int).then(lambda _: launched + 1)


@check
def a_callback_follows_its_handlers_kernels(device: str) -> None:
    x = torch.zeros(1000, device=device)
    expect(rpc.rpc_sync("callee", resume_after_a_call, (x,)), x + 2)


@check
def a_futures_value_may_have_references(device: str) -> None:
    x = torch.ones(3, device=device)
    rref, y = rpc.rpc_async("callee", identity, ((rpc.RRef(x), x),)).wait()
    expect(rref.local_value(), y)


def send_back(device: str) -> str:
    try:
        rpc.rpc_sync("caller", identity, (torch.ones(1, device=device),))
    except RuntimeError as error:
        return str(error)
    return "sent"


@check
def a_gpu_tensor_needs_a_map(device: str) -> None:
    outcome = rpc.rpc_sync("callee", send_back, (device,))
    if ("sent" if device == "cpu" else "set_device_map") not in outcome:
        raise AssertionError(outcome)


def layer() -> Any:
    torch.manual_seed(1)
    return torch.nn.Linear(8, 8)


def output_device(device: str) -> str:
    return str(RemoteModule(f"caller/{device}", layer)(torch.ones(8)).device)


@check
def a_modules_output_moves_to_the_cpu_with_no_map(device: str) -> None:
    if (found := rpc.rpc_sync("callee", output_device, (device,))) != "cpu":
        raise AssertionError(found)


@check
def gradients_return_by_the_inverse_map(device: str) -> None:
    module, local = RemoteModule(f"callee/{device}", layer), layer().to(device)
    optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=0.1)
    local_optimizer = torch.optim.SGD(local.parameters(), lr=0.1)
    for _ in range(3):
        x = torch.rand(4, 8, device=device, requires_grad=True)
        local_optimizer.zero_grad()
        local(local(x + 1)).square().mean().backward()
        local_optimizer.step()
        with autograd.context() as context:
            autograd.backward(context, [module(module(slowly(x))).square().mean()])
            expect(autograd.get_gradients(context)[x], x.grad)
            optimizer.step(context)


def work(rank: int, device: str, meeting: str) -> None:
    maps = {to: {0: 0} for to in ("caller", "callee") if rank == 0 and device != "cpu"}
    options = rpc.TensorPipeRpcBackendOptions(init_method=meeting, device_maps=maps, rpc_timeout=20)
    rpc.init_rpc(["caller", "callee"][rank], rank=rank, world_size=2, rpc_backend_options=options)
    failed = 0
    for run in CHECKS if rank == 0 else ():
        try:
            run(device)
            print(f"passed: {run.__name__}", flush=True)
        except Exception:
            failed += 1
            print(f"FAILED: {run.__name__}\n{traceback.format_exc()}", flush=True)
    if rank == 0:
        print(f"{len(CHECKS) - failed} passed, {failed} failed, on {device}", flush=True)
    rpc.shutdown()
    sys.exit(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda:0", "cpu"], default="cuda:0")
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = parser.parse_args().device, Path(folder, "store").as_uri()
        torch.multiprocessing.spawn(work, arguments, 2)
