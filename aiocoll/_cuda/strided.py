"""Copies between layouts with the driver alone, for arrays whose library is unknown."""

import ctypes
import itertools

from aiocoll._cuda.device import copy
from aiocoll._cuda.driver import Copy2D, CudaError, call
from aiocoll._cuda.view import DeviceView

_UNIFIED = 4
_MAX_PITCH = 2**31 - 1
_INVALID_VALUE = 1


def copy_elements(target: DeviceView, source: DeviceView, stream: int) -> None:
    """Queue a copy between views of one shape. It may take a call for each row, so it is slow."""
    if not target.size:
        return
    every = zip(target.shape, target.layout.strides, source.layout.strides, strict=True)
    axes = [axis for axis in every if axis[0] > 1]
    width = target.itemsize
    while axes and axes[-1][1:] == (width, width):
        width *= axes.pop()[0]
    pitched = [axis for axis in axes if all(width <= step <= _MAX_PITCH for step in axis[1:])]
    rows = max(pitched, default=(1, width, width))
    if pitched:
        axes.remove(rows)
    to, of = target.address, source.address
    for index in itertools.product(*(range(length) for length, _, _ in axes)):
        into = to + sum(at * axis[1] for at, axis in zip(index, axes, strict=True))
        out_of = of + sum(at * axis[2] for at, axis in zip(index, axes, strict=True))
        if not (pitched and _copy_rows(target, into, out_of, width, rows, stream)):
            for row in range(rows[0]):
                copy(target.device, into + row * rows[1], out_of + row * rows[2], width, stream)


def _copy_rows(
    view: DeviceView, target: int, source: int, width: int, rows: tuple[int, int, int], stream: int
) -> bool:
    """False if the driver declines, as it may for a pitch that it did not choose itself."""
    request = Copy2D(
        srcMemoryType=_UNIFIED,
        srcDevice=source,
        srcPitch=rows[2],
        dstMemoryType=_UNIFIED,
        dstDevice=target,
        dstPitch=rows[1],
        WidthInBytes=width,
        Height=rows[0],
    )
    try:
        with view.device.current():
            call("cuMemcpy2DAsync_v2", ctypes.byref(request), stream)
    except CudaError as error:
        if error.code != _INVALID_VALUE:
            raise
        return False
    return True
