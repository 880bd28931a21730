"""PyTorch's side of the store tests: `pytorch.py ROLE [PORT]`."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

HOST = "127.0.0.1"
LONG = timedelta(seconds=60)
SHORT = timedelta(milliseconds=50)


def host(port=0, world_size=None):
    """A server on loopback alone; left to itself, PyTorch listens on every interface."""
    listener = socket.create_server((HOST, port))
    port = listener.getsockname()[1]
    return dist.TCPStore(HOST, port, world_size, True, LONG, master_listen_fd=listener.detach())


def raises(error, operation, *arguments):
    try:
        operation(*arguments)
    except error:
        return True
    return False


def servers():
    """Starts an empty server for each line of input, and prints its port."""
    stores = []
    for _ in sys.stdin:
        stores.append(host())
        print(stores[-1].port, flush=True)


def rank_0(port):
    """Hosts a group of two, as `init_process_group` would."""
    store = host(int(port), world_size=2)
    store.set("question", "ping")
    store.barrier("halfway", 2)
    print(store.get("answer").decode())
    store.wait(["bye"])


def client(port):
    """Uses every operation on the server at `port`."""
    store = dist.TCPStore(HOST, int(port), timeout=LONG)
    assert store.get("from rust") == b"hello"
    store.set("k", "v")
    store.append("k", "w")
    assert store.get("k") == b"vw"
    assert store.compare_set("k", "other", "x") == b"vw"
    assert store.compare_set("k", "vw", "x") == b"x"
    assert store.compare_set("new", "expected", "x") == b"expected"
    assert store.compare_set("new", "", "") == b""
    assert [store.add("n", 5), store.add("n", -7), store.get("n")] == [5, -2, b"-2"]
    assert store.check(["k", "n"]) and not store.check(["k", "absent"])
    assert store.delete_key("new") and not store.delete_key("new")
    longest, largest = "a" * 8191, b"\0" * (8 << 20)
    store.multi_set([longest, "b"], [largest, b""])
    assert store.multi_get(["b", longest]) == [b"", largest]
    assert store.delete_key(longest)
    assert sorted(store.list_keys()) == ["b", "from rust", "k", "n"]
    assert store.num_keys() == 4

    store.queue_push("q", "1")
    store.queue_push("q", "2")
    assert store.queue_len("q") == 2
    assert [store.queue_pop("q"), store.queue_pop("q", False)] == [b"1", b"2"]
    assert raises(dist.QueueEmptyError, store.queue_pop, "q", False)

    assert raises(dist.DistStoreError, store.wait, ["k", "absent"], SHORT)
    assert raises(dist.DistStoreError, store.barrier, "lonely", 2, SHORT)
    with ThreadPoolExecutor(3) as threads:
        late = threads.submit(store.clone().get, "late")
        item = threads.submit(store.clone().queue_pop, "q")
        met = threads.submit(store.clone().barrier, "meeting", 2)
        store.wait(["meeting"])
        assert not met.done()
        store.barrier("meeting", 2)
        store.queue_push("q", "3")
        store.set("late", "4")
        assert [late.result(), item.result(), met.result()] == [b"4", b"3", None]
    store.set("from python", "hello")


def gloo():
    """Sums the ranks of the group that the environment names."""
    dist.init_process_group("gloo", timeout=LONG)
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total)
    dist.barrier()
    dist.destroy_process_group()
    print(total.item())


if __name__ == "__main__":
    roles = {role.__name__: role for role in [servers, rank_0, client, gloo]}
    roles[sys.argv[1]](*sys.argv[2:])
