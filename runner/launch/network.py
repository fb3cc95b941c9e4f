"""Addresses, network interfaces and sockets for the connections between ranks."""

import contextlib
import ipaddress
import itertools
import resource
import socket
import sys

from runner.errors import InputError

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_ADDRESS = "127.0.0.1"
# A gloo group takes a socket for each of its ranks. A rank has up to five that span the world (two
# under NCCL) and the smaller ones of the mesh's axes, and rank 0 also serves the rendezvous store.
SOCKETS_PER_PEER = 8
OTHER_FILES = 1024  # data, logs, libraries, CUDA and NCCL


def open_files_needed(world_size: int) -> int:
    return OTHER_FILES + SOCKETS_PER_PEER * world_size


def raise_open_file_limit(world_size: int) -> None:
    """Raise the soft limit on open files to what a rank needs, as far as the hard limit allows."""
    needed, (soft, hard) = open_files_needed(world_size), resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    if allowed < needed - OTHER_FILES * 3 // 4:
        raise InputError(
            f"each of {world_size} ranks may open {needed} files and sockets, but the hard limit "
            f"on {socket.gethostname()} is {hard}; have `ulimit -Hn` raised"
        )
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def resolve(host: str) -> str:
    """The IP address that `host` has as seen from this machine."""
    return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_address(host: str) -> str:
    """The address of this machine at which the ranks that look for `host` arrive.

    Here, its own name may stand for loopback, as in Debian's /etc/hosts, for a proxy's address,
    or for nothing yet.
    """
    import psutil

    interfaces = psutil.net_if_addrs().values()
    outer = [
        entry
        for entry in itertools.chain(*interfaces)
        if entry.family in (socket.AF_INET, socket.AF_INET6) and not is_loopback(entry.address)
    ]
    with contextlib.suppress(socket.gaierror):
        address = resolve(host)
        means_loopback = is_loopback(address) and host in ("localhost", address)
        if means_loopback or address in (entry.address for entry in outer):
            return address
    choices = [entry.address for entry in outer if entry.family == socket.AF_INET]
    if len(choices) > 1:
        raise InputError(
            f"on rank 0's node, {host} stands for none of the addresses at which other nodes can "
            f"reach it; set MASTER_ADDR to one of {', '.join(choices)}"
        )
    return choices[0] if choices else LOOPBACK_ADDRESS


def address_to_call(host: str) -> str:
    """Where rank 0 listens, also for the ranks on its node, to which `host` may mean loopback."""
    with contextlib.suppress(socket.gaierror):  # the store's client tries again
        if is_loopback(resolve(host)):
            return own_address(host)
    return host


def interface_towards(address: str) -> str | None:
    """The network interface through which this machine reaches the IP `address`."""
    import psutil

    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # this only picks a route, and sends nothing
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if own in (a.address for a in found)), None)
