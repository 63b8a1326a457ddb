"""A process that imports modules once, and forks Python programs for forking.py.

fork_server.py SOCKET_DESCRIPTOR MODULE...
"""

import ctypes
import gc
import importlib
import importlib.util
import os
import pickle
import runpy
import signal
import socket
import sys
import types

NAMESPACES = ("net", "mnt")
OWN_MODULES = ("aiocoll.testing", "aiocoll_gloo", "aiocoll_nccl", "aiocoll_shm", "aiocoll_zmq")
HERE = os.path.dirname(__file__)


def load(modules):
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # A collection in a program would copy every page.
    gc.enable()


def serve(requests):
    """Return only in a program, with its request."""
    requests.send(b"ready")
    while True:
        data, descriptors, _, _ = socket.recv_fds(requests, 2**20, 4)
        if not data:
            os._exit(0)
        request, (answer, *streams) = pickle.loads(data), descriptors
        if (child := os.fork()) == 0:
            requests.close()
            if "modules" in request:  # It asks for another server, which has these too.
                load(request["modules"])
                return serve(socket.socket(fileno=answer))
            move_in(request, streams)
            if program := os.fork():
                os.write(answer, b"%d" % program)
                os._exit(0)  # The program is now the child of the process that asked for it.
            if request["session"]:
                os.setsid()
            os.close(answer)
            return request
        if "modules" not in request:
            os.waitpid(child, 0)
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


def fork_its_children_too():
    """Leave a copy of this program as its own server: only an ancestor can adopt a process.

    This returns None in the program, and a request in each process that the copy forks.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        ours.close()
        with open(os.devnull, "r+b") as nothing:
            for stream in range(3):
                os.dup2(nothing.fileno(), stream)
        return serve(theirs)
    theirs.close()
    sys.path.append(HERE)
    importlib.import_module("forking").fork_programs_from(ours)
    sys.path.pop()
    return None


def run(request):
    """Do what the interpreter does with its command line."""
    first, *rest = request["arguments"]
    folder = {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.abspath(first)))
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([*given, *sys.path])
    importlib.invalidate_caches()
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    if first != "-uPc":
        sys.path.insert(0, folder)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        sys.argv[:] = rest
        runpy._run_module_as_main(rest[0])
    elif first in ("-c", "-uPc"):
        sys.argv[:] = ["-c", *rest[1:]]
        exec(rest[0], vars(main))
    else:
        sys.argv[:] = request["arguments"]
        main.__file__ = os.path.abspath(first)
        with open(first, "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    # A shell starts background jobs with these ignored.
    for number in signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    load(sys.argv[2:])
    for name in OWN_MODULES:  # After the freeze, so that their objects stay collectable.
        importlib.import_module(name)
    request = serve(socket.socket(fileno=int(sys.argv[1])))
    run((request["children"] and fork_its_children_too()) or request)
