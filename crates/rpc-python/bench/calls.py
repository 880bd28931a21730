"""The cases that time calls. Each checks its result."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from case import Case, Step
from torch.distributed import rpc

KIB, MIB = 1 << 10, 1 << 20


def identity(x: Any) -> Any:
    return x


def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def last(x: torch.Tensor) -> float:
    return float(x[-1])


def bounce(depth: int, here: str, there: str) -> int:
    return 0 if depth == 0 else 1 + int(rpc.rpc_sync(there, bounce, args=(depth - 1, there, here)))


class Table:
    def __init__(self) -> None:
        self.rows = torch.arange(100_000.0).unsqueeze(1).repeat(1, 64)

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        return self.rows[ids]


def call(function: Callable[..., Any], *args: Any) -> Any:
    return rpc.rpc_sync("w1", function, args=args)


def scalar() -> Step:
    return lambda: call(identity, 7) == 7


def builtin() -> Step:
    x = torch.ones(16)
    return lambda: call(torch.add, x, x).numpy()[0] == 2


def send(size: int, function: Callable[..., Any], read: Callable[[Any], float]) -> Step:
    """An ordinary tensor, changed before each call so that no side can use an old copy."""
    x = torch.rand(size // 4)
    view = x.numpy()

    def step() -> bool:
        view[-1] += 1
        return bool(read(call(function, x)) == view[-1])

    return step


def echo(size: int) -> Case:
    return Case(functools.partial(send, size, identity, lambda y: y.numpy()[-1]))


def state_dict() -> Step:
    weights = {f"layer{i}": torch.rand(16 + 331 * i) for i in range(200)}
    return lambda: torch.equal(call(identity, weights)["layer199"], weights["layer199"])


def rate() -> Step:
    def step() -> bool:
        futures = [rpc.rpc_async("w1", identity, args=(i,)) for i in range(500)]
        return [future.wait() for future in futures] == list(range(500))

    return step


def threads() -> Step:
    def client(answers: list[int]) -> None:
        answers.extend(call(identity, i) for i in range(50))

    def step() -> bool:
        answers: list[list[int]] = [[] for _ in range(8)]
        clients = [threading.Thread(target=client, args=(own,)) for own in answers]
        for thread in clients:
            thread.start()
        for thread in clients:
            thread.join()
        return answers == [list(range(50))] * 8

    return step


def nested() -> Step:
    return lambda: call(bounce, 7, "w1", "w0") == 7


def rref() -> Step:
    x = torch.rand(KIB)
    return lambda: torch.equal(rpc.remote("w1", identity, args=(x,)).to_here(), x)


def embedding() -> Step:
    table, ids = rpc.remote("w1", Table), torch.randint(100_000, (512,))
    return lambda: table.rpc_sync().lookup(ids)[0, 0] == ids[0]


WORKERS = 2
CASES = {
    "scalar": Case(scalar),
    "after_idle": Case(scalar, pause=0.01),
    "builtin": Case(builtin),
    "echo_4KiB": echo(4 * KIB),
    "echo_64KiB": echo(64 * KIB),
    "echo_1MiB": echo(MIB),
    "echo_16MiB": echo(16 * MIB),
    "echo_256MiB": echo(256 * MIB),
    "push_16MiB": Case(lambda: send(16 * MIB, last, float)),
    "compute_4MiB": Case(lambda: send(4 * MIB, doubled, lambda y: y.numpy()[-1] / 2)),
    "state_dict": Case(state_dict),
    "rate": Case(rate, operations=500),
    "threads": Case(threads, operations=400),
    "nested": Case(nested, operations=8),
    "rref": Case(rref),
    "embedding": Case(embedding),
}
