"""Keeps the tests' workers on loopback, and out of the user's configuration."""

import os
import secrets

os.environ.update(
    TENSOR_RPC_SECRET=secrets.token_hex(),
    TP_SOCKET_IFNAME="lo",
    GLOO_SOCKET_IFNAME="lo",
    # Neither CUDA nor a pool of threads survives the fork that starts a worker.
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
)
for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TENSOR_RPC_TRANSPORTS"):
    os.environ.pop(name, None)
