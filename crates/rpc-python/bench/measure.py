"""Times one suite on one implementation, and prints each case's microseconds as JSON."""

import argparse
import importlib
import json
import os
import socket
import subprocess
import sys
import warnings

import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["pytorch", "tensor_rpc"])
    parser.add_argument("--suite", choices=["calls", "shapes", "training"], default="calls")
    parser.add_argument("--link", choices=["shm", "tcp"], default="shm")
    parser.add_argument("--only", metavar="CASE,..", help="default: all")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    parser.add_argument("--seat", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    os.environ["TENSOR_RPC_TRANSPORTS"] = options.link
    if options.side == "tensor_rpc":
        importlib.import_module("tensor_rpc").install()
    suite, rpc = importlib.import_module(options.suite), torch.distributed.rpc
    names = (
        [name.strip() for name in options.only.split(",")] if options.only else list(suite.CASES)
    )
    if unknown := set(names) - set(suite.CASES):
        parser.error(f"{options.suite} has no case {min(unknown)}, only {', '.join(suite.CASES)}")

    rank, port = options.seat or (0, free_port())
    others = [
        subprocess.Popen([sys.executable, *sys.argv, "--seat", str(other), str(port)])
        for other in range(1, suite.WORKERS)
        if rank == 0
    ]
    try:
        tcp = {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]}
        settings = rpc.TensorPipeRpcBackendOptions(
            init_method=f"tcp://127.0.0.1:{port}", **(tcp if options.link == "tcp" else {})
        )
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=suite.WORKERS, rpc_backend_options=settings)
        if rank == 0:
            print(json.dumps({it: suite.CASES[it].microseconds(options.seconds) for it in names}))
        rpc.shutdown()
        if any(other.wait(60) for other in others):
            sys.exit("a worker has failed")
    finally:
        for other in others:
            other.kill()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


if __name__ == "__main__":
    main()
