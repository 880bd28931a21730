"""From an `init_method` to the store on which the workers meet."""

import contextlib
import ipaddress
import itertools
import os
import socket
from dataclasses import dataclass
from typing import Any
from urllib.parse import ParseResult, parse_qsl, urlparse

from . import _native
from ._torch import torch

_joins = itertools.count()
# As in PyTorch, it lasts until the next one, since faster workers may already be joining again.
_hosted: Any = None


@dataclass
class Plan:
    """How a worker joins. It has a `url`, a `master` or a `store`."""

    rank: int
    world_size: int | None
    url: str | None = None
    master: tuple[str, int] | None = None
    store: Any = None
    kind_key: str | None = None
    bind: str | None = None


def plan(init_method: str, rank: int, world_size: int | None) -> Plan:
    if not isinstance(init_method, str):
        raise TypeError(f"init_method must be a URL such as 'env://', not {init_method!r}")
    init_method = init_method.strip()
    url = urlparse(init_method)
    if url.scheme not in ("env", "tcp", "file", "grpc"):
        return _by_handler(init_method, rank, world_size)
    result = Plan(*_place(url, rank, world_size), bind=_bind())
    named = _variable("TENSOR_RPC_STORE") if url.scheme == "env" else ""
    if url.scheme == "grpc" or named.lower() not in ("", "env://"):
        result.url = named or f"grpc://{url.netloc}"
        return result
    # The other stores end with their job, so no key in them is stale.
    result.kind_key = f"rpc_prefix_{next(_joins)}/kind"
    if url.scheme == "file":
        if not url.path:
            raise _error(url, "path missing")
        if url.netloc.lower() not in ("", "localhost"):
            raise _error(url, f"the path must be absolute, with a third slash: {init_method!r}")
        # The path itself is left to a process group, whose store has another format.
        result.url = f"file://{url.path}.tensor-rpc"
        return result
    host, port = _master(url)
    if _launcher_hosts(host, port):
        result.master = host, port
    elif torch is not None and torch.distributed.is_available():
        result.master = host, port
        if result.rank == 0:
            _host(host, port, result.bind)
    else:
        result.url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    return result


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _error(url: ParseResult, why: str) -> ValueError:
    return ValueError(f"Error initializing RPC using {url.scheme}:// rendezvous: {why}")


def _required(url: ParseResult, name: str) -> str:
    if value := _variable(name):
        return value
    raise _error(url, f"environment variable {name} expected, but not set")


def _whole(url: ParseResult, name: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise _error(url, f"{name} must be a whole number, zero or above, and is {text!r}")
    if int(text) >= 1 << 32:
        raise _error(url, f"{name} is too large: {text}")
    return int(text)


def _place(url: ParseResult, rank: int, world_size: int | None) -> tuple[int, int | None]:
    """The rank, and the size unless the group is dynamic."""
    given, wants_size = dict(parse_qsl(url.query)), world_size == -1
    if rank != -1:
        given["rank"] = str(rank)
    elif url.scheme == "env" and "rank" not in given:
        given["rank"] = _required(url, "RANK")
        wants_size |= world_size is None and bool(_variable("WORLD_SIZE"))
    if world_size and world_size != -1:
        given["world_size"] = str(world_size)
    elif wants_size and "world_size" not in given:
        if url.scheme != "env":
            raise _error(url, "world size parameter missing")
        given["world_size"] = _required(url, "WORLD_SIZE")
    if "rank" not in given:
        raise _error(url, "rank parameter missing")
    size = given.get("world_size")
    return _whole(url, "the rank", given["rank"]), _whole(
        url, "the world size", size
    ) if size else None


def _master(url: ParseResult) -> tuple[str, int]:
    if url.scheme == "env":
        host, port = _required(url, "MASTER_ADDR").strip("[]"), _required(url, "MASTER_PORT")
    elif url.hostname and url.port is not None:
        host, port = url.hostname, str(url.port)
    else:
        raise _error(url, "port number missing" if url.hostname else "host missing")
    if not 0 < (number := _whole(url, "the port", port)) < 1 << 16:
        raise _error(url, f"the port must be from 1 to 65535, and is {number}")
    return host, number


def _launcher_hosts(host: str, port: int) -> bool:
    theirs = _variable("MASTER_ADDR").strip("[]").lower(), _variable("MASTER_PORT")
    is_launched = _variable("TORCHELASTIC_USE_AGENT_STORE").lower() == "true"
    return is_launched and theirs == (host.lower(), str(port))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _host(host: str, port: int, bind: str | None) -> None:
    """Starts torch's server, or shares it, so that a process group can use the same port."""
    global _hosted
    listener = None
    if _is_loopback(host) and _is_loopback(bind or host):
        # Torch would listen on every interface. If the port is taken, torch shares it or says so.
        with contextlib.suppress(OSError):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family).detach()
    _hosted = torch.distributed.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener,
    )


def _by_handler(init_method: str, rank: int, world_size: int | None) -> Plan:
    """For a scheme that has been registered with torch."""
    if torch is None:
        raise ValueError(f"init_method must be env://, tcp://, file:// or grpc://: {init_method!r}")
    store, rank, size = next(torch.distributed.rendezvous(init_method, rank, world_size or -1))
    bind = _bind()
    if not (bind or _variable("TENSOR_RPC_BIND")):
        # Such a store does not say which address reached it.
        with contextlib.suppress(OSError):
            bind = socket.gethostbyname(socket.gethostname())
    return Plan(rank, size if size > 0 else None, store=store, bind=bind)


def _bind() -> str | None:
    name = _variable("TP_SOCKET_IFNAME")
    if not name or _variable("TENSOR_RPC_BIND"):
        return None
    if address := _native.interface_address(name):
        return address
    raise ValueError(f"TP_SOCKET_IFNAME is {name!r}, but no interface of that name has an address")
