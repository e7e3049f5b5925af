"""Find the operating system user who owns the client socket of a connection from this machine."""

import ipaddress
import os
import pwd
import socket
import struct
import subprocess
import sys
from pathlib import Path

type Address = tuple[str, int]

ROOT_UID = 0
DISCARD_PORT = 9
# From Linux's sock_diag(7) and netlink(7).
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, TCP_LISTEN, ANY = 4, 20, 1, 10, 0xFFFFFFFF
NETLINK_HEADER = struct.Struct("=IHH8x")  # length, type, flags
DIAG_REQUEST = struct.Struct("=BB2xI4s16s16s4xII")  # family, protocol, states, both ports, both addresses, cookie
DIAG_RESPONSE = struct.Struct("=xB62xII")  # state, user, inode


def is_own_user(client: Address, server: Address) -> bool:
    """Return whether the client socket belongs to this process's user or to root, who can read the data anyway."""
    return find_socket_owner(client, server) in get_own_uids()


def get_own_uids() -> set[int]:
    return {os.geteuid(), ROOT_UID}


def resolve_uid(user: str) -> int:
    """Return the UID of `user`, which is a user name or a number. Raise KeyError for an unknown name."""
    return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid


def is_local_address(host: str) -> bool:
    """Return whether `host` is an address of this machine, which the kernel then selects as its own source address."""
    if ipaddress.ip_address(host).is_loopback:
        return True
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as route_probe:
        # Connecting a UDP socket sends no packet.
        return route_probe.connect_ex((host, DISCARD_PORT)) == 0 and route_probe.getsockname()[0] == host


def find_socket_owner(client: Address, server: Address) -> int | None:
    """Return the UID that owns the client socket, or None if it is closed or on another machine."""
    if sys.platform != "linux":
        return _query_lsof(client, server)
    uid = _query_netlink(client, server)
    return _read_proc_net_tcp(client, server) if uid is None else uid


def _query_netlink(client: Address, server: Address) -> int | None:
    source, target = ipaddress.ip_address(client[0]), ipaddress.ip_address(server[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    ports = struct.pack("!HH", client[1], server[1])
    request = DIAG_REQUEST.pack(family, socket.IPPROTO_TCP, ANY, ports, source.packed, target.packed, ANY, ANY)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as kernel:
            kernel.send(
                NETLINK_HEADER.pack(NETLINK_HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST) + request
            )
            response = kernel.recv(8192)
    except OSError:  # a sandbox may block netlink sockets
        return None
    if NETLINK_HEADER.unpack_from(response)[1] != SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = DIAG_RESPONSE.unpack_from(response, NETLINK_HEADER.size)
    # The kernel reports a closed socket (inode 0) as root's, and may return a listening socket on the same port.
    return int(uid) if inode and state != TCP_LISTEN else None


def _read_proc_net_tcp(client: Address, server: Address) -> int | None:
    """Look up the socket's UID in /proc/net/tcp. Slower than netlink, but it also works in a sandbox."""

    def format_address(host: str, port: int) -> str:
        words = struct.iter_unpack("=I", ipaddress.ip_address(host).packed)
        return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"

    endpoints = [format_address(*client), format_address(*server)]
    with Path("/proc/net/tcp6" if ":" in client[0] else "/proc/net/tcp").open() as table:
        return next((int(row[7]) for row in map(str.split, table) if row[1:3] == endpoints and row[9] != "0"), None)


def _query_lsof(client: Address, server: Address) -> int | None:
    command = ["lsof", "-nP", "-Fun", f"-iTCP:{client[1]}"]
    expected_line = "n" + "->".join(
        f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in (client, server)
    )
    uid = None
    for line in subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines():
        if line.startswith("u"):
            uid = int(line[1:])
        elif line == expected_line:
            return uid
    return None
