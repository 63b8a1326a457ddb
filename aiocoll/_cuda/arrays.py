"""The CUDA arrays of one operation, and the streams that order the work on them.

Of a CuPy array it uses ``data.ptr``, ``device.id``, ``shape``, ``strides``, ``dtype`` and slices.
Of a tensor it uses what `adapter` does, and ``get_device``, ``detach`` and slices.
"""

import math
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from aiocoll._algorithms.composition import MESSAGES
from aiocoll._arrays.adapter import Array, dlpack_gpu, from_torch, library_of, new_array, present
from aiocoll._arrays.binding import Binding
from aiocoll._arrays.dtypes import identify, storage_of
from aiocoll._arrays.libraries import FOREIGN, import_quietly, makers
from aiocoll._core.batches import current_batch
from aiocoll._core.future import Handoff, Promise, StreamUse
from aiocoll._core.validation import stream_handle
from aiocoll._cuda import dlpack, nans
from aiocoll._cuda.device import Device, Event, copy, device_of, get_device, ordinal_of
from aiocoll._cuda.driver import LEGACY_STREAM, PER_THREAD_STREAM, CudaError
from aiocoll._cuda.launch_order import DeviceCall
from aiocoll._cuda.libraries import NATIVE, library_in_use, scratch
from aiocoll._cuda.readiness import when_ended
from aiocoll._cuda.streams import SpareStream, refuse_capture, require_on
from aiocoll._cuda.view import DeviceView, layout_at, shared_layout
from aiocoll._cuda.workspace import EXPECTED, Workspace, needs
from aiocoll.backend import Call


class GpuArrays:
    """One operation's CUDA arrays. Only the methods that say "on a worker" may block."""

    def __init__(self, binding: Binding, stream: object, made: list[StreamUse]) -> None:
        self.ready: list[Event] = []
        self.packing: list[Array] = []
        """What a queued copy reads and writes, until ``ready``."""
        self._binding = binding
        self._batch = current_batch()
        if self._batch is not None:
            self._batch.size += 1
        self._made = made
        self._library = FOREIGN
        self._workspace: Workspace | None = None
        self._given = None if stream is None else (stream_handle(stream), stream)
        self._current: dict[str, tuple[int, object]] = {}
        self._producers: dict[int, bool] = {}
        """The streams to follow, and whether each is known not to be capturing."""
        self._device: Device | None = None
        self._spare: SpareStream | None = None

    @property
    def device(self) -> Device:
        """It may block if no array has been adapted."""
        if self._device is None:
            self._device = device_of(self._binding)
        return self._device

    def adapt(self, given: Any, name: str, library: str) -> Array:
        if library == FOREIGN:
            return self._foreign(given, name)
        array, self._library = _native(given, library, name), library
        self._claim(array.data.device, name)
        self._producers.setdefault(self._stream_of(library), False)
        return array

    def expect(self, like: Any = None) -> None:
        """Arrays may be made later, on another thread, so note this one's streams now."""
        if like is not None:
            self.adapt(like, "like", library_of(like))
            self._producers.clear()  # It is never read.
        if self._binding.ordinal is not None:
            for library in NATIVE:
                self._stream_of(library)

    def share_streams(self, other: "GpuArrays") -> None:
        """In place of `expect`: take the streams that another has noted, on the caller's thread."""
        self._current = dict(other._current)

    def new(self, dtype: str, shape: tuple[int, ...], library: str) -> Array:
        """An array for the result."""
        array = self._blank(dtype, shape, library)
        if array.native is not None:
            home = self._given or self._current[array.library]
            note = NATIVE[array.library].used_on
            self._made.append(partial(note, weakref.ref(array.native), self.device, home))
        return array

    def reserve(self, call: Call, rank: int, size: int) -> Collection[str]:
        """Before `pack`: allocate the call's workspace. Returns what `load_kernels` must load."""
        binding = self._binding
        nbytes, flagged = needs(call, rank, size, binding.abilities or EXPECTED)
        if nbytes or binding.abilities is None:
            self._workspace = workspace = Workspace(binding)
            if nbytes:
                library = "numpy" if self._library == FOREIGN else self._library
                workspace.memory = self._blank("uint8", (nbytes,), library).data
            if flagged and (found := NATIVE.get(self._library) or library_in_use()):
                works = nans.has_kernels(found, self.device, flagged)
                workspace.library = None if works is False else found
                if works is None:
                    return flagged
        return ()

    def load_kernels(self, dtypes: Collection[str]) -> None:
        """On a worker."""
        workspace = self._workspace
        assert workspace is not None and workspace.library is not None
        nans.load_kernels(workspace.library, self.device, dtypes)
        if not nans.has_kernels(workspace.library, self.device, dtypes):
            workspace.library = None

    def _blank(self, dtype: str, shape: tuple[int, ...], library: str) -> Array:
        """From that library if it is at hand, and otherwise scratch memory."""
        device = self.device
        for maker in makers(library):
            if NATIVE[maker].usable():
                stream = self._stream_of(maker)
                self._follow(stream)
                if (made := NATIVE[maker].empty(dtype, shape, device, stream)) is not None:
                    return _native(made, maker, "a new array")
        self._producers[self._spare_stream()] = True
        storage = storage_of(dtype)
        flat = scratch(math.prod(shape) * storage.itemsize, device, self._spare_stream())
        return Array(flat.view(storage).reshape(*shape), dtype, FOREIGN)

    def stand_in(self, array: Array) -> Array:
        library = "numpy" if array.native is None else array.library
        return self._blank(array.dtype, array.shape, library)

    def pack(
        self, pairs: Sequence[tuple[Array, Array]], *, defer: bool
    ) -> list[tuple[Array, Array]]:
        """Queue what copies the libraries can, record ``ready``, and return the other pairs.

        With ``defer`` it queues none, since an earlier operation may yet write the sources.
        """
        others = []
        with self.device.current():  # Once for all, as each asks the driver.
            for stream in self._producers:
                self._follow(stream)
            for target, source in pairs:
                if defer or target.native is None:
                    others.append((target, source))
                else:
                    self._copy(target, source, self._stream_of(target.library))
            self._record()
        return others

    def pack_slowly(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """On a worker, for what `pack` left."""
        with self.device.in_background():
            stream = self._spare_stream()
            for event in self.ready:
                event.precede(stream)
            try:
                for target, source in pairs:
                    self._copy(target, source, stream)
            finally:
                self.ready = [Event(self.device, stream)]

    def when_ready(self) -> Promise[None]:
        return when_ended(self.device, tuple(self.ready))

    def call(self, like: Call, handoff: Promise[Handoff] | None, result: object) -> DeviceCall:
        """The call, to follow ``ready``. ``handoff`` is resolved once it is on the stream."""
        device = self.device
        queued = partial(hand_off, device, handoff, result)
        fields = like.kind, like.inputs, like.outputs, like.op, like.peer, like.key, like.signature
        made = DeviceCall(*fields, device=device, ready=tuple(self.ready), queued=queued)
        if self._batch is not None and like.kind in MESSAGES:
            made.batch = self._batch
        made.workspace = self._workspace
        return made

    def allocate(self, wanted: Sequence[tuple[str, tuple[int, ...], str]]) -> list[Array]:
        """On a worker: `new`, for shapes that the caller did not know."""
        for library in {library for _, _, library in wanted}:
            _load(library)
        with self.device.in_background():
            for library in NATIVE:
                self._current[library] = self._from_afar(library)
            self._given = None
            arrays = [self.new(*each) for each in wanted]
            self._record()  # The memory may be recycled, and still in use by the stream's work.
        return arrays

    def assign(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """On a worker: copy the second of each pair to the first, in order, and wait for it."""
        try:
            self.pack_slowly(pairs)
        finally:
            self.settle()

    def convert(self, arrays: Sequence[Array], libraries: Sequence[str]) -> list[Any]:
        """On a worker: hand plain arrays to the user, each in its library and that one's memory."""
        for library in set(libraries):
            _load(library)
        results, pairs = [], []
        for array, library in zip(arrays, libraries, strict=True):
            made = array
            if array.native is None and _can_make(library):
                (made,) = self.allocate([(array.dtype, array.shape, library)])
            if made.native is None:
                made = new_array(array.dtype, array.shape) if array.on_cuda else array
            if made is not array:
                pairs.append((made, array))
            results.append(present(made, library) if made.native is None else made.native)
        if pairs:
            self.assign(pairs)
        return results

    def settle(self) -> None:
        """On a worker: wait for all that has been queued."""
        with self.device.in_background():
            for event in self.ready:
                event.wait()
        self.packing.clear()

    def _copy(self, target: Array, source: Array, stream: int) -> None:
        if not target.data.size:
            return
        self.packing += target, source
        if target.plain and source.plain:
            addresses = target.buffer().address, source.buffer().address
            copy(self.device, *addresses, target.data.nbytes, stream)
        elif target.native is not None and source.native is not None:
            NATIVE[target.library].copy(target.native, source.native, self.device, stream)
        else:
            target.data.assign(source.data, stream)

    def _record(self) -> None:
        for stream in self._producers:
            self.ready.append(Event(self.device, stream))
        self._producers.clear()

    def _claim(self, device: Device, name: str) -> None:
        if device is self._device and self._given is None:
            return
        if (mine := self._binding.fix(device.ordinal)) != device.ordinal:
            error = ValueError(
                f"the array is on {device}, but this rank uses cuda:{mine}. Move it there, or join "
                f"with device='{device}'. For several GPUs in one process, use join_devices()"
            )
            error.add_note(f"The array is {name}.")
            raise error
        self._device = device
        if self._given is not None:
            require_on(device, self._given[1])

    def _stream_of(self, library: str) -> int:
        if self._given is not None:
            return self._given[0]
        if library not in self._current:
            self._current[library] = NATIVE[library].current_stream(self.device)
        return self._current[library][0]

    def _from_afar(self, library: str) -> tuple[int, object]:
        """The caller's stream, or the nearest that another thread can use at this moment."""
        stream, owner = self._given or self._current.get(library, (0, None))
        if stream == PER_THREAD_STREAM:
            stream = LEGACY_STREAM  # which waits for every thread's
        return (self._spare_stream() if self.device.is_capturing(stream) else stream), owner

    def _follow(self, stream: int) -> None:
        if not self._producers.get(stream):
            refuse_capture(self.device, stream)
            self._producers[stream] = True

    def _spare_stream(self) -> int:
        if self._spare is None:
            self._spare = SpareStream(self.device)
        return self._spare.handle

    def _foreign(self, given: Any, name: str) -> Array:
        if (ordinal := dlpack_gpu(given)) is None:
            return self._from_interface(given, name)
        self._claim(get_device(ordinal), name)
        stream = self._spare_stream() if self._given is None else self._given[0]
        self._follow(stream)
        if stream == PER_THREAD_STREAM:  # Not every exporter takes it.
            stream = self._spare_stream()
            self._follow(stream)
        array = dlpack.read(given, name, self.device, stream)
        if self._spare is not None and self.device.is_capturing(stream):
            self._spare.reusable = False  # The exporter has drawn it into a capture.
        refuse_capture(self.device, stream)
        return array

    def _from_interface(self, given: Any, name: str) -> Array:
        interface = given.__cuda_array_interface__
        try:
            (address, read_only), shape = interface["data"], tuple(interface["shape"])
            described, strides = np.dtype(interface["typestr"]), interface.get("strides")
            stream, mask = interface.get("stream"), interface.get("mask")
        except (KeyError, TypeError, ValueError) as error:
            raise TypeError(
                f"{name} says that it is on a GPU, but its __cuda_array_interface__ is malformed "
                f"({error!r}). Pass a torch or CuPy array"
            ) from None
        if mask is not None:
            raise TypeError(f"{name} is a masked array, whose mask would be lost. Pass its data")
        dtype, storage = _identify(described, name)
        try:
            device = get_device(ordinal_of(address)) if all(shape) else self.device
        except CudaError as error:
            raise ValueError(f"{name} does not point to a GPU's memory: {error}") from None
        self._claim(device, name)
        if stream is not None:
            self._follow(stream_handle(stream))
        if self._given is not None:
            self._follow(self._given[0])
        layout = layout_at(address, shape, strides and tuple(strides), storage)
        if read_only:
            layout.flags.writeable = False
        return Array(DeviceView(layout, device, given), dtype, FOREIGN)


def hand_off(device: Device, handoff: Promise[Handoff] | None, result: object, done: Event) -> None:
    """An operation's work is on the stream, and ``done`` follows it."""

    def precede(stream: int) -> None:
        with device.current():
            refuse_capture(device, stream)
            done.precede(stream)

    if handoff is not None:
        handoff._succeed((precede, result))


def _native(given: Any, library: str, name: str) -> Array:
    if library == "cupy":
        dtype, storage = _identify(given.dtype, name)
        layout = shared_layout(address := given.data.ptr, given.shape, given.strides, storage)
        view = DeviceView(layout, get_device(given.device.id), given, address)
        return Array(view, dtype, library, native=given)
    array = from_torch(given, name, shared_layout)
    # Detached, so that it stays with this memory whatever is assigned to the tensor's data.
    array.library, array.native = library, given.detach()
    array.data = DeviceView(
        array.data, get_device(given.get_device()), array.native, given.data_ptr()
    )
    return array


def _identify(described: np.dtype[Any], name: str) -> tuple[str, np.dtype[Any]]:
    if not described.isnative:
        raise TypeError(f"{name} is big-endian, which a GPU cannot compute with. Convert it")
    dtype = identify(described)[0]
    if (storage := storage_of(dtype)).kind == "V":
        raise TypeError(f"{name} is on a GPU, and dtype {dtype} is no number. View it as integers")
    return dtype, storage


def _load(library: str) -> None:
    """Import what a new array needs, unless a library that will do is there."""
    for maker in makers(library):
        if not _can_make(library):
            import_quietly(maker.removesuffix(".cuda"))


def _can_make(library: str) -> bool:
    return any(NATIVE[maker].usable() for maker in makers(library))
