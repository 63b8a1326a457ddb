"""One rank in a process of its own. It prints what it hears, and obeys lines on stdin."""

import ctypes
import os
import socket
import sys

from aiocoll._control import JoinSpec, join_channel, parse_address
from aiocoll._core import reactor


class Printer:
    def __getattr__(self, name):
        return lambda *arguments: print(name, *arguments, flush=True)


async def join(address, rank, size, heartbeat, name):
    spec = JoinSpec(name, int(rank), int(size), parse_address(address), None, 30, float(heartbeat))
    channel = await join_channel(spec, b"")
    channel.listen(Printer())
    return channel


if sys.platform == "linux":  # As libraries have: a socket whose name is no path and no IP address.
    netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
joining = reactor.spawn(join(*sys.argv[1:]))
print("started", flush=True)
channel = joining.result()
for command in map(str.strip, sys.stdin):
    if command == "close":
        reactor.spawn(channel.close()).result()
        break
    if command == "hold the GIL":
        ctypes.PyDLL(None).usleep(1_500_000)
    elif command == "fork" and os.fork() == 0:
        alone = reactor.spawn(join(sys.argv[1], 0, 1, 1, "child")).result()
        print("child", alone.size, flush=True)
        sys.stdin.readline()
        break
    elif command == "fork":
        os.wait()
    print("done", flush=True)
