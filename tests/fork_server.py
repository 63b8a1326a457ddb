"""A process that imports modules once, and forks ranks for forking.py.

fork_server.py SOCKET_DESCRIPTOR MODULE...
"""

import ctypes
import gc
import importlib
import os
import pickle
import socket
import sys

NAMESPACES = ("net", "mnt")


def serve(requests):
    """Return only in a rank, with its request."""
    requests.send(b"ready")
    while True:
        data, descriptors, _, _ = socket.recv_fds(requests, 2**20, 4)
        if not data:
            sys.exit()
        answer, *streams = descriptors
        if (parent := os.fork()) == 0:
            requests.close()
            request = pickle.loads(data)
            move_in(request, streams)
            if rank := os.fork():
                os.write(answer, b"%d" % rank)
                os._exit(0)  # The rank is now the child of the process that asked for it.
            os.close(answer)
            if "SIMULATED_CUDA" in os.environ:
                importlib.import_module("simulator.startup.sitecustomize")
            return request
        os.waitpid(parent, 0)
        for each in descriptors:
            os.close(each)


def move_in(request, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.setpgid(0, request["group"])
    for kind in NAMESPACES if request["beside"] else ():
        with open(f"/proc/{request['beside']}/ns/{kind}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv[:] = request["argv"]
    sys.path[:] = dict.fromkeys([*request["env"]["PYTHONPATH"].split(os.pathsep), *sys.path])
    importlib.invalidate_caches()


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()  # A collection in a rank would copy every page. aiocoll's objects stay collectable.
    gc.enable()
    importlib.import_module("aiocoll.testing")
    exec(serve(socket.socket(fileno=int(sys.argv[1])))["code"], {"__name__": "__main__"})
