"""On the path of a new process, this keeps the garbage collector off what its imports have made.

Going over that again and again takes a third of the time of importing torch, and slows the exit.
Whatever else is alive during an import is never collected either, so it is not for tests of leaks.
"""

import gc
import sys


def _freeze_if_importing(phase, _):
    frame = sys._getframe() if phase == "stop" else None
    while frame and frame.f_code.co_filename != "<frozen importlib._bootstrap>":
        frame = frame.f_back
    if frame:
        gc.freeze()


gc.callbacks.append(_freeze_if_importing)
