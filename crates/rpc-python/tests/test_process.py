"""Signals, forks, exits, `install()`, and other installations of torch."""

import concurrent.futures
import os
import signal
import threading
import time

import pytest
import tensor_rpc as rpc
import torch
from harness import echo, fork, free_port, group, join, python, write_script

gate = threading.Event()


def wait_for_gate():
    gate.wait()
    return 7


def open_gate():
    gate.set()


def is_interrupted(wait):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.15, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        wait()
    return time.monotonic() - start < 5


@group()
def test_ctrl_c_interrupts_any_wait_and_leaves_it_usable():
    future, chained = (
        rpc.rpc_async("w1", wait_for_gate),
        rpc.rpc_async("w1", wait_for_gate).then(id),
    )
    theirs, ours = rpc.remote("w1", wait_for_gate), rpc.remote("w0", wait_for_gate)
    for wait in (
        lambda: rpc.rpc_sync("w1", wait_for_gate),
        future.wait,
        chained.wait,
        lambda: torch.futures.wait_all([future]),
        theirs.to_here,
        ours.local_value,
    ):
        assert is_interrupted(wait)
    gate.set()
    rpc.rpc_sync("w1", open_gate)
    assert future.wait() == theirs.to_here() == ours.local_value() == 7


def test_ctrl_c_interrupts_joining_and_shutdown(tmp_path):
    def work(rank):
        if rank == 0:
            assert is_interrupted(lambda: join(0, 2, f"tcp://127.0.0.1:{free_port()}"))
        join(rank, 2, (tmp_path / "store").as_uri())
        if rank == 0:
            assert is_interrupted(rpc.shutdown)
        else:
            with pytest.raises(RuntimeError, match="shut down"):
                rpc.rpc_sync("w0", wait_for_gate)

    fork(work, 2)


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        with pytest.raises(RuntimeError, match="belongs to the parent"):
            echo(1)
        self.rows[index] += rpc.get_worker_info().id + 1
        return self.rows[index].sum()


def load(rows):
    loader = torch.utils.data.DataLoader(Rows(rows), num_workers=2, multiprocessing_context="fork")
    return [int(total) for total in loader], int(rows.sum())


@group()
def test_a_data_loaders_forks_get_private_copies_and_disturb_nothing():
    rows = echo(torch.zeros(4, 50_000))
    assert load(rows) == ([50_000] * 4, 0)
    assert rpc.rpc_sync("w1", load, (rows,)) == ([100_000] * 4, 0)
    assert echo(1) == 1


@group()
def test_a_forked_child_can_join_a_group_of_its_own(tmp_path):
    inherited = rpc.rpc_async("w1", wait_for_gate)
    inherited.then(id)

    def child(rank):
        with pytest.raises(RuntimeError, match="belongs to the parent"):
            inherited.wait()
        join(rank, 2, (tmp_path / "inner").as_uri())
        assert echo(2) == 2
        rpc.shutdown()

    fork(child, 2)
    rpc.rpc_sync("w1", open_gate)
    assert echo(1) == 1


def test_the_interpreter_exits_cleanly_under_busy_handlers(tmp_path):
    script = """
        import sys, threading, time
        import tensor_rpc as rpc, torch

        started = threading.Barrier(6)

        def forever(step):
            started.wait()
            while True:
                eval(step)

        rpc.init_rpc("w", None, 0, 1, rpc.TensorPipeRpcBackendOptions(init_method=sys.argv[1]))
        steps = "0", "torch.ones(99, 99).sum()", "time.sleep(2.2)", "threading.Event().wait()"
        kept = [rpc.remote("w", forever, (step,)) for step in steps]
        call = "rpc.rpc_async('w', int).wait()"
        rpc.rpc_async("w", time.sleep, (0.1,)).then(lambda _: forever(call))
        started.wait()

        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.5)

        last = SlowToGo()
        sys.exit(0)
    """
    python(write_script(tmp_path, script), (tmp_path / "store").as_uri())


def test_an_exit_hook_from_before_the_import_can_use_the_agent(tmp_path):
    script = """
        import atexit, sys

        atexit.register(lambda: (print(rpc.rpc_sync("w", abs, (-7,))), rpc.shutdown()))
        sys.modules["torch"] = None
        import tensor_rpc as rpc

        rpc.init_rpc("w", None, 0, 1, rpc.TensorPipeRpcBackendOptions(init_method=sys.argv[1]))
    """
    done = python(write_script(tmp_path, script), (tmp_path / "store").as_uri())
    assert (done.stdout, done.stderr) == ("7\n", "")


def test_a_watchdog_can_stop_a_shutdown(tmp_path):
    def work(rank):
        join(rank, 2, (tmp_path / "store").as_uri())
        if rank == 0:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                watchdog = pool.submit(lambda: (gate.wait(), rpc.shutdown(graceful=False)))
                with pytest.raises(RuntimeError):
                    rpc.shutdown()
                watchdog.result()
        else:
            with pytest.raises(RuntimeError, match="shut down"):
                rpc.rpc_sync("w0", open_gate_and_hang)

    fork(work, 2)


def open_gate_and_hang():
    # Time for the main thread to get into its shutdown.
    time.sleep(0.3)
    gate.set()
    threading.Event().wait()


USER = """
    import torch.distributed.autograd as dist_autograd
    import torch.distributed.rpc as rpc
    from torch.distributed.nn import RemoteModule
    from torch.distributed.optim import DistributedOptimizer
    from torch.distributed.rpc import RRef, rpc_sync

    def work(rank, url):
        from torch._C._distributed_rpc import PyRRef, _is_current_rpc_agent_set

        classes = RRef, dist_autograd.context, RemoteModule, DistributedOptimizer
        for ours in rpc.init_rpc, rpc_sync, *classes:
            assert ours.__module__.startswith("tensor_rpc"), ours
        rpc.init_rpc(f"w{rank}", None, rank, 2, rpc.TensorPipeRpcBackendOptions(init_method=url))
        assert _is_current_rpc_agent_set() and isinstance(rpc.remote(1 - rank, int), PyRRef)
        assert rpc_sync(1 - rank, torch.add, (torch.ones(1), 1)) == 2
        rpc.shutdown()
"""


def test_install_starts_no_thread_and_reaches_earlier_imports_and_spawned_children(tmp_path):
    script = f"""
    import os, sys, torch
    {USER}
    if __name__ == "__main__":
        threads = os.listdir("/proc/self/task")
        import tensor_rpc
        tensor_rpc.install()
        tensor_rpc.install()
        assert os.listdir("/proc/self/task") == threads
        assert torch.nn.parallel.distributed.RRef is tensor_rpc.RRef
        torch.multiprocessing.spawn(work, (sys.argv[1],), 2)
    """
    python(write_script(tmp_path, script), (tmp_path / "store").as_uri())


def test_install_works_once_torchs_rpc_is_gone(tmp_path):
    script = f"""
    import sys, torch

    GONE = "rpc", "autograd", "optim.optimizer", "nn.api", "nn.jit"
    GONE = *("torch.distributed." + name for name in GONE), "torch._C._distributed_rpc"

    class Refusal:
        def find_spec(name, *_):
            if name.startswith(GONE):
                raise ModuleNotFoundError(name)

    for name in [name for name in sys.modules if name.startswith(GONE)]:
        del sys.modules[name]
    del torch.distributed.rpc, torch.distributed.autograd
    del torch._C._distributed_rpc, torch._C._rpc_init
    sys.meta_path.insert(0, Refusal)

    import tensor_rpc
    tensor_rpc.install()
    {USER}
    torch.multiprocessing.start_processes(work, (sys.argv[1],), 2, start_method="fork")
    """
    python(write_script(tmp_path, script), (tmp_path / "store").as_uri())


def test_without_torch_it_carries_arrays(tmp_path):
    script = """
        import asyncio, os, sys
        sys.modules["torch"] = None
        import numpy as np, tensor_rpc as rpc

        @rpc.functions.async_execution
        def relay(x):
            return rpc.rpc_async("w0", np.negative, (x,)).then(lambda future: future.wait() + 1)

        async def main(x):
            assert (await rpc.rpc_async("w1", relay, (x,)) == 1 - x).all()

        rank = int(os.fork() == 0)
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
        x = np.arange(100_000.0)
        asyncio.run(main(x))
        assert rpc.remote(1 - rank, np.array, (x,)).rpc_sync().sum() == x.sum()
        rpc.shutdown()
        sys.exit(0 if rank else os.wait()[1] > 0)
    """
    python(write_script(tmp_path, script), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
