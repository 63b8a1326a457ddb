"""Which forms of IP address count as private, so that ``"auto"`` may send in the clear."""

from aiocoll._backends.privacy import find_public

PRIVATE_IPS = """
    127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 172.31.255.254 192.168.1.1 100.64.0.1 100.127.255.254
    169.254.3.4 ::1 fc00::1 fd12::1 fe80::1 fe80::1%eth0 ::ffff:10.0.0.1
"""


PUBLIC_IPS = """
    8.8.8.8 11.0.0.1 172.15.255.255 172.32.0.1 192.169.0.1 100.63.255.255 100.128.0.1 198.18.0.1
    198.51.100.1 203.0.113.1 2001:db8::1 2600::1 fec0::1 ::ffff:8.8.8.8 64:ff9b::10.0.0.1
"""


def test_which_addresses_are_private():
    assert find_public(PRIVATE_IPS.split()) is None
    for ip in PUBLIC_IPS.split():
        assert find_public(["10.0.0.1", ip]) == ip
