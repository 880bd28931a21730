"""A PyTorch trainer that gets its batches from a Rust worker.

cargo build --release --example batch_server
python crates/rpc-python/examples/batch_trainer.py target/release/examples/batch_server
"""

import os
import socket
import subprocess
import sys

import tensor_rpc as rpc
import torch

model = torch.nn.Linear(2, 1)


@rpc.expose
def predict(points: torch.Tensor) -> torch.Tensor:
    return model(points)


def train() -> float:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for step in range(200):
        points, heights = rpc.rpc_sync("server", "batch", args=(step, 64))
        loss = torch.nn.functional.mse_loss(model(points), heights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return float(loss.detach())


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
    with subprocess.Popen([sys.argv[1]], env=os.environ | {"RANK": "1"}):
        rpc.init_rpc("trainer", rank=0, world_size=2)
        try:
            loss = train()
            print(f"last loss: {loss:.1e}")
            print(rpc.rpc_sync("server", "quiz"))
        finally:
            rpc.shutdown()
    if loss > 1e-4:
        sys.exit("the model has not learnt the plane")


if __name__ == "__main__":
    main()
