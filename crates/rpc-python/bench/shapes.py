"""The cases that time other kinds of values, and other ways of calling. Each checks its result."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from calls import MIB, call, identity
from case import Case, Step
from torch.distributed import rpc


@dataclass
class Sample:
    name: str
    tags: dict[str, float]
    features: torch.Tensor


def echo(make: Callable[[], Any], probe: Callable[[Any], Any]) -> Case:
    """`probe` reads a little of a value, so that the check adds little to the time."""

    def prepare() -> Step:
        value = make()
        expected = probe(value)
        return lambda: bool(probe(call(identity, value)) == expected)

    return Case(prepare)


def samples() -> list[Sample]:
    return [Sample(f"n{i}", {"a": i, "b": i / 3}, torch.rand(8)) for i in range(300)]


def sparse() -> torch.Tensor:
    rows = torch.randint(1_000_000, (1, 2000))
    return torch.sparse_coo_tensor(rows, torch.rand(2000, 32), (1_000_000, 32))


def module() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(96, 96) for _ in range(12)))


def callbacks() -> Step:
    def step() -> bool:
        calls = [rpc.rpc_async("w1", identity, args=(i,)) for i in range(200)]
        futures = [it.then(lambda done: done.value() + 1) for it in calls]
        return list(torch.futures.wait_all(futures)) == list(range(1, 201))

    return step


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def forward(x: Any) -> Any:
    return rpc.rpc_async("w2", identity, args=(x,))


def fetch(rref: Any) -> Any:
    return rref.to_here()


def passed_rref() -> Step:
    rref = rpc.remote("w2", identity, args=(7,))
    return lambda: call(fetch, rref) == 7


def mute() -> None:
    """Both sides print a handler's exception."""
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115


def fail() -> None:
    raise ValueError("on purpose")


def error() -> Step:
    call(mute)

    def step() -> bool:
        try:
            call(fail)
        except ValueError as raised:
            return "on purpose" in str(raised)
        return False

    return step


def hammer(count: int) -> int:
    return sum(rpc.rpc_sync("w0", identity, args=(1,)) for _ in range(count))


def callers() -> Step:
    def step() -> bool:
        futures = [rpc.rpc_async(f"w{i}", hammer, args=(100,)) for i in range(1, WORKERS)]
        return all(future.wait() == 100 for future in futures)

    return step


def beside_bulk() -> Step:
    start = functools.partial(rpc.rpc_async, "w1", identity, args=(torch.rand(8 * MIB),))
    bulk = start()

    def step() -> bool:
        nonlocal bulk
        if bulk.done():
            bulk = start()
        return bool(call(identity, 7) == 7)

    return step


WORKERS = 4
CASES = {
    "tensors_5000": echo(lambda: [torch.rand(16) for _ in range(5000)], lambda x: x[-1][3]),
    "bfloat16_300KB": echo(lambda: torch.rand(150_001).bfloat16(), lambda x: x[-1]),
    "transposed_3MB": echo(lambda: torch.rand(1000, 750).T, lambda x: x[5, 900]),
    "columns_of_12MB": echo(lambda: torch.rand(3000, 1000)[:, ::4], lambda x: x[2000, 200]),
    "chunks_of_4MB": echo(lambda: torch.rand(1000, 1000).unbind(), lambda x: x[-1][5]),
    "objects_300": echo(samples, lambda x: x[-1].features[0]),
    "floats_100k": echo(lambda: [i / 7 for i in range(100_000)], lambda x: x[-1]),
    "bytes_5MB": echo(lambda: np.random.default_rng().bytes(5_000_000), lambda x: x[-9:]),
    "numpy_512B": echo(lambda: np.arange(64.0), lambda x: x[-1]),
    "numpy_10MB": echo(lambda: np.arange(1_250_000.0), lambda x: x[-1]),
    "sparse": echo(sparse, lambda x: x._values()[-1, -1]),
    "module": echo(module, lambda x: x[-1].bias[0]),
    "callbacks": Case(callbacks, operations=200),
    "async_function": Case(lambda: lambda: call(forward, 7) == 7),
    "passed_rref": Case(passed_rref),
    "error": Case(error),
    "callers": Case(callers, operations=100 * (WORKERS - 1)),
    "beside_bulk": Case(beside_bulk),
}
