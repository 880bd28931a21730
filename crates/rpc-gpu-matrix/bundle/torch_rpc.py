"""Times PyTorch RPC with GPU tensors, as `gpu-matrix bench` times tensor-rpc.

Each case adds a line of JSON to the results. All traffic stays on this host. With `--device cpu`
it makes the same calls and checks their contents, and records no time.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed import rpc
from torch.multiprocessing.spawn import spawn

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SIZES = [4, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB, GIB]
TAIL = 4
# How many seconds the warm passes of one case go on, their checks included.
BUDGET = 0.7


class Route(NamedTuple):
    """One of TensorPipe's ways, and the link of tensor-rpc that it is compared with."""

    link: str
    workers: list[str]
    transports: list[str] | None
    channels: list[str] | None


# With only one channel for GPU tensors on offer, a call that succeeds has used it.
ROUTES = {
    "cuda_ipc": Route("shm", ["caller", "callee"], None, ["cuda_ipc", "basic"]),
    "default": Route("shm", ["caller", "callee"], None, None),
    "cuda_xth": Route("local", ["caller"], None, ["cuda_xth", "basic"]),
    "cuda_basic": Route("tcp-no-ipc", ["caller", "callee"], ["uv"], ["cuda_basic", "basic"]),
}


def echo(x: torch.Tensor) -> torch.Tensor:
    return x


def send(x: torch.Tensor) -> torch.Tensor:
    """A kernel consumes the bytes that arrive last."""
    return x[-TAIL:] + 0


def run_pass(
    callee: str, case: Callable[[torch.Tensor], torch.Tensor], base: torch.Tensor, number: int
) -> list[float]:
    """Calls once for each buffer, checks the results, and gives the times in microseconds."""
    complete = torch.cuda.current_stream().synchronize if base.is_cuda else lambda: None
    # From 1 MiB up the buffers are more than any L2 cache holds.
    buffers = min(max(256 * MIB // base.numel(), 4), 256) if base.is_cuda else 2
    # Every buffer differs from the last pass's, so a stale result does not pass.
    inputs = [base + (index + 37 * number) % 256 for index in range(buffers)]
    complete()
    times, results = [], []
    for x in inputs:
        start = time.perf_counter()
        results.append(rpc.rpc_sync(callee, case, args=(x,)))
        complete()
        times.append((time.perf_counter() - start) * 1e6)
    for x, result in zip(inputs, results, strict=True):
        if result.device != x.device or not torch.equal(result, case(x)):
            raise RuntimeError(f"{x.numel()} bytes came damaged")
    return times


def measure(options: argparse.Namespace, route: Route) -> None:
    sizes = [size for size in SIZES if size <= options.largest]
    for size, case in itertools.product(sizes, [echo, send]):
        base = torch.randint(256, (size,), dtype=torch.uint8, device=options.device)
        cold = run_pass(route.workers[-1], case, base, 0)[0]
        start = time.perf_counter()
        warm: list[float] = []
        for number in itertools.count(1):
            warm += run_pass(route.workers[-1], case, base, number)
            if number >= 2 and (not base.is_cuda or time.perf_counter() - start > BUDGET):
                break
        print(f"done: PyTorch RPC, {case.__name__}, {size} B on {base.device}", flush=True)
        figure: dict[str, Any] = {
            "contender": "PyTorch RPC",
            "link": route.link,
            "path": options.channel,
            "case": case.__name__,
            "bytes": size,
            "cold": cold,
            "median": statistics.median_high(warm),
            "samples": len(warm),
        }
        if base.is_cuda:
            with options.results.open("a") as results:
                print(json.dumps(figure), file=results)


def work(rank: int, options: argparse.Namespace, meeting: Path) -> None:
    route = ROUTES[options.channel]
    on_gpu = options.device != "cpu"
    settings = rpc.TensorPipeRpcBackendOptions(
        init_method=meeting.as_uri(),
        device_maps={route.workers[-1]: {0: 0}} if on_gpu and rank == 0 else None,
        _transports=route.transports,
        _channels=route.channels,
    )
    rpc.init_rpc(
        route.workers[rank], rank=rank, world_size=len(route.workers), rpc_backend_options=settings
    )
    if rank == 0:
        measure(options, route)
    rpc.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channel", choices=ROUTES, required=True)
    parser.add_argument("--device", choices=["cuda:0", "cpu"], default="cuda:0")
    parser.add_argument("--largest", type=int, default=GIB, help="leave out larger tensors")
    parser.add_argument("--results", type=Path, required=True)
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.exit(1, "PyTorch sees no GPU\n")
    print(f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}", flush=True)
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        workers = len(ROUTES[options.channel].workers)
        spawn(work, (options, Path(folder) / "store"), workers)


if __name__ == "__main__":
    main()
