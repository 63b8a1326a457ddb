"""Several "hosts" on one machine: network namespaces, joined by a bridge and by nothing else.

    with Hosts(2) as hosts:                   # skips the test where namespaces cannot be made
        env = hosts.meeting()
        with hosts.ranks(work, [0, 0, 1], env=env) as job:     # each rank's host; a `Ranks`
            job.expect("ready")
            hosts.cut(1)
            results = job.results()

Every host has ``lo`` and ``eth0``, no default route, and all its ports free. Files are shared.
`add_network` gives each an ``eth1`` too.
"""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from aiocoll.testing import Ranks

WITH_HOST_TABLE = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']
_IP, _TC = (shutil.which(x) or shutil.which(x, path="/usr/sbin:/sbin") for x in ("ip", "tc"))
_NOBODY = ("lladdr", "02:00:00:00:00:01", "nud", "permanent")  # No interface has this address.


class Hosts:
    """Leaving the ``with`` block kills what was started here and removes the namespaces."""

    def __init__(self, n):
        if sys.platform != "linux" or os.geteuid() != 0 or _IP is None:
            pytest.skip("network namespaces need Linux, root and iproute2")
        self.ips = [f"10.213.0.{host + 1}" for host in range(n)]
        self.second_ips = [f"10.213.1.{host + 1}" for host in range(n)]
        self.ipv6s = [f"fd00:213::{host + 1:x}" for host in range(n)]
        stem = f"aiocoll-{os.getpid()}-{secrets.token_hex(3)}"
        self._switch = f"{stem}-switch"
        self._names = [f"{stem}-{host}" for host in range(n)]
        self._made = []
        self._processes = []
        self._mends = []
        self._folder = tempfile.TemporaryDirectory(prefix="hosts-")
        try:
            self._build()
        except BaseException as error:
            refused = not self._made and isinstance(error, RuntimeError)
            self.close()
            if refused:
                pytest.skip(f"cannot make a network namespace: {error}")
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in self._processes:
            with process:
                process.kill()
        self._processes.clear()
        while self._made:
            _ip("netns", "delete", self._made.pop())
        self._folder.cleanup()

    def command(self, host, *argv):
        """Return the command line that runs ``argv`` on a host, as that very process."""
        prefix = [_IP, "netns", "exec", self._names[host]]
        table = Path(self._folder.name, str(host))
        if table.exists():
            # `ip netns exec` has made a mount namespace, so nothing else sees this.
            prefix += [*WITH_HOST_TABLE, str(table)]
        return [*prefix, *map(str, argv)]

    def run(self, host, *argv, timeout=30, **options):
        command = self.command(host, *argv)
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)

    def start(self, host, *argv, **options):
        self._processes.append(subprocess.Popen(self.command(host, *argv), **options))
        return self._processes[-1]

    def meeting(self, ipv6=False, **more):
        """The variables with which ranks meet on host 0, and ``more``. ``ipv6`` also enables it."""
        if ipv6:
            self.enable_ipv6()
        address = f"[{self.ipv6s[0]}]:29500" if ipv6 else f"{self.ips[0]}:29500"
        return {"AIOCOLL_ADDRESS": address, "AIOCOLL_TOKEN": secrets.token_hex(16), **more}

    def ranks(self, target, placement, *args, **options):
        """Start `Ranks`, with rank ``r`` on host ``placement[r]``."""

        def on_its_host(rank, command):
            return self.command(placement[rank], *command)

        return Ranks(target, len(placement), *args, wrap=on_its_host, **options)

    def name(self, host, names):
        """Make ``{name: ip}`` the host table of what is started on a host from now on."""
        rows = {"localhost": "127.0.0.1", **names}.items()
        Path(self._folder.name, str(host)).write_text("".join(f"{ip} {n}\n" for n, ip in rows))

    def add_address(self, host, address):
        """Give a host's ``eth0`` one more address, such as ``"198.51.100.1/24"``."""
        _ip("-n", self._names[host], "address", "add", address, "dev", "eth0")

    def enable_ipv6(self):
        """Give the hosts their ``ipv6s``, or skip the test."""
        try:
            for name, ip in zip(self._names, self.ipv6s, strict=True):
                _ip("-n", name, "address", "replace", f"{ip}/64", "dev", "eth0", "nodad")
        except RuntimeError as error:
            pytest.skip(f"no IPv6: {error}")

    def add_network(self):
        """Join the hosts by a second bridge, at which they have ``eth1`` and ``second_ips``."""
        self._wire("bridge1", "second", "eth1", self.second_ips)

    def cut(self, host):
        """Drop a host's packets at the bridge. Neither side is told."""
        port = ("-n", self._switch, "link", "set", f"port{host}")
        _ip(*port, "nomaster")
        self._mends.append((*port, "master", "bridge0"))

    def drop(self, source, target, interface="eth0"):
        """Lose what one host sends to another, and nothing else. Neither is told."""
        ip = (self.ips if interface == "eth0" else self.second_ips)[target]
        neighbours, entry = ("-n", self._names[source], "neighbour"), (ip, "dev", interface)
        _ip(*neighbours, "replace", *entry, *_NOBODY)
        self._mends.append((*neighbours, "delete", *entry))

    def drop_port(self, source, target, port):
        """Lose what a host sends to one TCP port of another, as a firewall would."""
        here, gateway = ("-n", self._names[source]), ("10.213.0.254", "dev", "eth0")
        _ip(*here, "neighbour", "replace", *gateway, *_NOBODY)
        _ip(*here, "route", "replace", "default", "via", *gateway, "table", "9")
        rule = ("to", self.ips[target], "ipproto", "tcp", "dport", str(port), "table", "9")
        try:
            _ip(*here, "rule", "add", *rule)
        except RuntimeError as error:
            pytest.skip(f"no routing by port: {error}")
        self._mends.append((*here, "rule", "delete", *rule))

    def interrupt(self, source, target, seconds):
        """`drop` for a moment. One process does both steps, so that starting it adds no time."""
        entry = f"{self.ips[target]} dev eth0"
        command = [_IP, "-n", self._names[source], "-batch", "-"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as batch:
            print("neighbour replace", entry, *_NOBODY, file=batch.stdin)
            print("link show lo", file=batch.stdin, flush=True)
            batch.stdout.readline()
            time.sleep(seconds)
            batch.communicate(f"neighbour delete {entry}\n")
        assert batch.returncode == 0

    def heal(self):
        """Undo every `cut`, `drop` and `drop_port`."""
        for command in dict.fromkeys(self._mends):
            _ip(*command)
        self._mends.clear()

    def separate(self, first, second):
        """Drop the packets between two hosts. Each still reaches the others."""
        for host in first, second:
            port = ("link", "set", f"port{host}", "type", "bridge_slave", "isolated", "on")
            _ip("-n", self._switch, *port)

    def cap(self, rate):
        """Limit what each host sends to a rate such as ``"1gbit"``."""
        bucket = ("tbf", "rate", rate, "burst", "128kb", "latency", "50ms")
        for name in self._names:
            _ip("netns", "exec", name, _TC, "qdisc", "replace", "dev", "eth0", "root", *bucket)

    def bytes_carried(self):
        """All that the hosts have sent to the bridge so far, with the headers."""
        links = json.loads(_ip("-n", self._switch, "-json", "-statistics", "link", "show"))
        return sum(
            each["stats64"]["rx"]["bytes"] for each in links if "bridge" not in each["ifname"]
        )

    def remote_shell(self):
        """Return the path of a program that takes one of ``ips`` and a command, as ssh does.

        It gives each host a name of its own, by which MPI tells hosts apart.
        """
        lines = ["#!/bin/sh", 'ip=$1; shift; case "$ip" in']
        for host, ip in enumerate(self.ips):
            command = shlex.join(self.command(host, "unshare", "--uts", "sh", "-c"))
            lines.append(f'{ip}) exec {command} "hostname host{host}; $*";;')
        path = Path(self._folder.name, "remote-shell")
        path.write_text("\n".join([*lines, "esac", "exit 255", ""]))
        path.chmod(0o700)
        return path

    def _build(self):
        # The bridge has a namespace too, so that the machine's own network is never touched.
        for name in (self._switch, *self._names):
            _ip("netns", "add", name)
            self._made.append(name)
        self._wire("bridge0", "port", "eth0", self.ips)
        for name in self._names:
            _ip("-n", name, "link", "set", "lo", "up")

    def _wire(self, bridge, stem, interface, ips):
        switch = ("-n", self._switch, "link")
        _ip(*switch, "add", bridge, "up", "type", "bridge")
        for host, name in enumerate(self._names):
            port = f"{stem}{host}"
            _ip(*switch, "add", port, "type", "veth", "peer", "name", interface, "netns", name)
            _ip(*switch, "set", port, "master", bridge, "up")
            _ip("-n", name, "address", "add", f"{ips[host]}/24", "dev", interface)
            _ip("-n", name, "link", "set", interface, "up")


def _ip(*arguments):
    done = subprocess.run([_IP, *arguments], capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise RuntimeError(f"ip {' '.join(arguments)}: {done.stderr.strip()}")
    return done.stdout
