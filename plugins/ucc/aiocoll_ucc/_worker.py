"""The UCX worker under a UCC context, which UCC does not hand out.

UCC cannot cancel a request, and ends a context in an order that suits only a healthy one: it frees
its requests, then polls until every peer has answered, and destroys the worker last. Destroying the
worker first needs no peer, and after it nothing reads or writes a request's memory.
"""

from typing import Any

from . import _abi, _library
from ._abi import ffi, libc

# The worker that UCC is given to destroy must not fail for want of a port.
_SPARE = {"UCX_TCP_PORT_RANGE": "0"}


class Worker:
    """It is found by the values in UCC's structures, whose offsets differ between versions."""

    def __init__(self, library: _library.Library, context: Any) -> None:
        self._ucx = library.ucx
        self._entry = _progress_entry(library, context)
        transport = ffi.new("void **")
        library.check(library.c.ucc_tl_context_get(context, b"ucp", transport), "open UCX")
        library.c.ucc_tl_context_put(transport[0])
        words = _words(transport[0])
        if self._entry.arg not in words:
            raise _unknown_layout(library)
        start = ffi.cast("uintptr_t *", transport[0]) + words.index(self._entry.arg) - 1
        self._record = ffi.cast("struct tl_ucp_worker *", start)

    def address(self) -> bytes:
        """What peers are told, to connect to it."""
        handle, data, size = self._record.ucp_worker, ffi.new("void **"), ffi.new("size_t *")
        if self._ucx.ucp_worker_get_address(handle, data, size) != _abi.UCC_OK:
            raise RuntimeError("UCX failed to give its address")
        address = bytes(ffi.buffer(data[0], size[0]))
        self._ucx.ucp_worker_release_address(handle, data[0])
        return address

    def destroy(self) -> bool:
        """End all transfers and connections. Return whether the context can now be destroyed.

        For that, it needs a worker to destroy, and is left a new one that has no endpoints.
        """
        record, spare = self._record, ffi.new("uintptr_t *")
        # UCX aborts if a read of a peer's memory is half done. Finishing one needs no peer.
        while self._ucx.ucp_worker_progress(record.ucp_worker):
            pass
        self._ucx.ucp_worker_destroy(record.ucp_worker)
        record.ep_hash.n_buckets = 0
        no_params = ffi.new("uint64_t[64]")
        with _library.settings(_SPARE, {}):
            if self._ucx.ucp_worker_create(record.ucp_context, no_params, spare) != _abi.UCC_OK:
                return False
        record.ucp_worker = self._entry.arg = spare[0]
        return True


def _progress_entry(library: _library.Library, context: Any) -> Any:
    """The entry by which a context polls its worker. Adding to their list shows where that is."""
    function = library.ucx.ucp_worker_progress
    before = _words(context)
    library.check(library.c.ucc_context_progress_register(context, function, ffi.NULL), "start")
    changed = [index for index, word in enumerate(_words(context)) if word != before[index]]
    library.c.ucc_context_progress_deregister(context, function, ffi.NULL)
    if len(changed) == 1:
        head = ffi.cast("struct progress_entry *", ffi.cast("uintptr_t *", context) + changed[0])
        entry = head.prev
        while entry != head:
            if entry.fn == ffi.cast("void *", function):
                return entry
            entry = entry.prev
    raise _unknown_layout(library)


def _words(block: Any) -> list[int]:
    count = libc.malloc_usable_size(block) // ffi.sizeof("uintptr_t")
    return list(ffi.cast("uintptr_t *", block)[0:count])


def _unknown_layout(library: _library.Library) -> RuntimeError:
    return RuntimeError(
        f"this build of UCC {library.version} has no UCX worker where a release has it, so a group "
        "could not be closed. Use a release, with `ucp` in UCC_CL_BASIC_TLS"
    )
