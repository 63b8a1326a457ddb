"""Tells whether a group's addresses are all private, so that "auto" may send in the clear."""

import ipaddress
from collections.abc import Iterable

# Python's own is_private differs from one version to the next, and is true of more.
_PRIVATE = [
    ipaddress.ip_network(each)
    for each in (
        *("127.0.0.0/8", "::1/128"),
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"),
        *("169.254.0.0/16", "fe80::/10"),
    )
]


def find_public(ips: Iterable[str]) -> str | None:
    """The first of these that is not private."""
    return next((ip for ip in ips if not _is_private(ip)), None)


def _is_private(ip: str) -> bool:
    address = ipaddress.ip_address(ip)
    if isinstance(address, ipaddress.IPv6Address):
        address = address.ipv4_mapped or address
    return any(address in network for network in _PRIVATE)
