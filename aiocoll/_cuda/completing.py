"""Makes a `StreamBackend` of a `Backend` that takes CUDA buffers but knows no streams."""

from collections.abc import Sequence
from functools import partial

from aiocoll._cuda.device import Device
from aiocoll._cuda.pinned import HostDeviceCopier
from aiocoll._cuda.waiting import Report
from aiocoll.backend import DONE, Backend, Call, Context, Outcome, StreamBackend

# An engine may use a buffer until it finishes the call, however long ago its group ended.
_unfinished: set[Call] = set()


class CompletingEngine(StreamBackend):
    """Wraps a `Backend`. `launch` waits for the stream and then the calls, so none overlap."""

    api_version = 1

    def __init__(self, context: Context, inner: Backend, device: Device) -> None:
        super().__init__(context)
        assert context.gpu is not None
        self._inner = inner
        self._copier = HostDeviceCopier(device, context.gpu.stream, context.interrupted, self.check)
        self.operations = inner.operations  # type: ignore[misc]
        self.reduces = inner.reduces  # type: ignore[method-assign]

    def launch(self, calls: Sequence[Call]) -> None:
        self._copier.drain()
        reports = [self._start(call) for call in calls]
        for report in reports:
            if isinstance(outcome := report.wait(self.context.interrupted), Exception):
                raise outcome

    def check(self) -> None:
        """Nothing is left running by a `launch` that returns."""

    def close(self, *, abort: bool) -> None:
        self._inner.close()

    def _start(self, call: Call) -> Report:
        report = Report()
        _unfinished.add(call)
        call.finish = partial(_finish, call, report)
        try:
            self._inner.start(call)
        except Exception as error:
            call.finish(error)
            raise
        return report


def _finish(call: Call, report: Report, outcome: Outcome = DONE, /) -> None:
    call.finish = report  # Ends the cycle, which would keep the buffers until a collection.
    _unfinished.discard(call)
    report(outcome)
