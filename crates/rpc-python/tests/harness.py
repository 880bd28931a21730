"""Runs a test in real processes."""

import faulthandler
import functools
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest
import tensor_rpc as rpc


def scale(quick, full):
    """For tests that run small every time, and at full scale on request."""
    return full if "RPC_TESTKIT_FULL_SCALE" in os.environ else quick


LIMIT = scale(180, 7200)
FORK = multiprocessing.get_context("fork")


def fork(work, size):
    """Runs `work(rank)` in each of `size` processes, all of which must succeed."""

    def child(rank):
        faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
        signal.alarm(LIMIT)
        work(rank)

    processes = [FORK.Process(target=child, args=(rank,)) for rank in range(size)]
    for process in processes:
        process.start()
    try:
        left = {process.sentinel: process for process in processes}
        while left:
            for sentinel in multiprocessing.connection.wait(list(left)):
                process = left.pop(sentinel)
                process.join()
                assert process.exitcode == 0, f"rank {processes.index(process)} failed"
    finally:
        for process in processes:
            process.kill()
            process.join()


def join(rank, size, init_method, **options):
    options = rpc.TensorPipeRpcBackendOptions(init_method=init_method, **options)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=options)


def group(size=2, link="shm", variables=(), loses=None, **options):
    """Runs the test on "w0", while "w1" and any others serve. The worker `loses` must die in it."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            def work(rank):
                os.environ["TENSOR_RPC_TRANSPORTS"] = kwargs.get("link", link)
                os.environ.update(variables)
                join(rank, size, Path(folder, "store").as_uri(), **options)
                if rank == 0:
                    test(*args, **kwargs)
                if loses is None:
                    return rpc.shutdown()
                with pytest.raises(RuntimeError, match=f'without "{loses}"'):
                    rpc.shutdown()

            with tempfile.TemporaryDirectory() as folder:
                fork(work, size)

        return run

    return decorate


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_script(folder, source):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    return path


def python(*args, **variables):
    """Runs a new interpreter, which must succeed, and gives what it printed."""
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=LIMIT
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def rust_program(name):
    return Path(os.environ["RUST_EXAMPLES"], name)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def sockets(listening):
    """Copies of this process's TCP sockets that listen, or of those that do not."""
    for entry in list(Path("/proc/self/fd").iterdir()):
        if entry.is_socket():
            with socket.socket(fileno=os.dup(int(entry.name))) as it:
                listens = it.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if it.family != socket.AF_UNIX and listens == listening:
                    yield it


def identity(value):
    return value


def echo(value):
    return rpc.rpc_sync("w1", identity, (value,))
