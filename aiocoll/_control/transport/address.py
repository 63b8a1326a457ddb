"""Rendezvous addresses, as people type them."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass

_FORMS = "write host:port, tcp://host:port, ipc://path or file://path"
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?")
_MAX_IPC_PATH_BYTES = 103  # What sockaddr_un holds on every platform.


@dataclass(frozen=True)
class Address:
    """``host`` and ``port`` for the scheme ``tcp``; an absolute ``path`` for the others."""

    scheme: str
    host: str = ""
    port: int = 0
    path: str = ""

    @classmethod
    def of(cls, sock: socket.socket) -> "Address":
        """What a socket is bound to."""
        name = sock.getsockname()
        return cls("tcp", name[0], name[1]) if isinstance(name, tuple) else cls("ipc", path=name)

    @property
    def socket_name(self) -> str | tuple[str, int]:
        """In the form that ``connect`` takes."""
        return self.path or (self.host, self.port)

    def __str__(self) -> str:
        if self.scheme != "tcp":
            return f"{self.scheme}://{self.path}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"


def parse_address(text: str) -> Address:
    """Parse an address, or raise ``ValueError`` saying what is wrong with it."""
    if not isinstance(text, str):
        raise TypeError(f"an address must be a str, not {type(text).__name__}")
    scheme, separator, rest = text.strip().partition("://")
    scheme, rest = (scheme.lower(), rest) if separator else ("tcp", scheme)
    try:
        if scheme == "tcp":
            return _parse_tcp(rest.removesuffix("/"))
        if scheme in ("ipc", "file"):
            return _parse_path(scheme, rest)
        raise ValueError(f"the scheme {scheme!r} is unknown; {_FORMS}")
    except ValueError as error:
        raise ValueError(f"{text!r} is not a valid address: {error}") from None


def parse_host(text: str) -> str:
    """Return the canonical form of a host name or an IP address, with or without brackets."""
    host = text.strip()
    bracketed = host.startswith("[") and host.endswith("]")
    try:
        return str(ipaddress.ip_address(host[1:-1] if bracketed else host))
    except ValueError:
        if not _HOST_NAME.fullmatch(host):
            raise ValueError(f"{host!r} is not a host name or an IP address") from None
    return host.lower()


def parse_port(text: str) -> int:
    port = text.strip()
    if not (port.isascii() and port.isdigit() and int(port) <= 65535):
        raise ValueError(f"the port must be a number from 0 to 65535, not {port!r}")
    return int(port)


def _parse_tcp(text: str) -> Address:
    host, separator, port = text.rpartition(":")
    if not separator or text.endswith("]"):
        raise ValueError(f"it has no port; {_FORMS}")
    if ":" in host and not host.startswith("["):
        raise ValueError("an IPv6 address needs brackets, as in [::1]:29500")
    return Address("tcp", parse_host(host), parse_port(port))


def _parse_path(scheme: str, text: str) -> Address:
    if not text or "\0" in text:
        raise ValueError(f"it needs a path, as in {scheme}:///tmp/job")
    path = os.path.abspath(os.path.expanduser(text))
    if scheme == "ipc" and len(os.fsencode(path)) > _MAX_IPC_PATH_BYTES:
        raise ValueError(f"the full path of a socket may be at most {_MAX_IPC_PATH_BYTES} bytes")
    return Address(scheme, path=path)
