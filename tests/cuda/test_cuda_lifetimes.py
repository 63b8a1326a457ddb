"""When the driver is started, and when what it gave is given back."""

import gc

import aiocoll
from aiocoll._cuda import device, driver, streams


def list_backends():
    assert aiocoll.backends()["nccl"].available
    assert driver._library.cache_info().currsize == 0


def test_listing_backends_does_not_start_the_driver(simulate):
    simulate(list_backends)


def collect_a_cycle():
    made = []

    def call(name, *arguments):
        made.append(name)
        driver.call(name, *arguments)

    device.call = streams.call = call
    gpu = device.get_device(0)
    cycle = [streams.OwnedStream(gpu)]
    cycle += device.Allocation(gpu, 64, cycle[0]), cycle
    del cycle
    gc.collect()
    gc.collect()
    assert made.index("cuMemFreeAsync") < made.index("cuStreamDestroy_v2")


def test_garbage_memory_is_freed_before_its_stream_is_destroyed(simulate):
    simulate(collect_a_cycle)
