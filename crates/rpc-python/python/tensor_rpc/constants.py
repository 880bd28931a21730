"""Defaults, under PyTorch's names."""

DEFAULT_RPC_TIMEOUT_SEC: float = 60.0
DEFAULT_INIT_METHOD = "env://"
DEFAULT_SHUTDOWN_TIMEOUT: float = 0
DEFAULT_NUM_WORKER_THREADS = 16
# In place of a timeout, it stands for the worker's default.
UNSET_RPC_TIMEOUT: float = -1.0
