import asyncio

import pytest

from declaim.runtime.concurrency import for_each


async def test_for_each_processes_every_item_within_limit():
    in_flight = set()
    peak_counts = []

    async def process_item(item):
        in_flight.add(item)
        peak_counts.append(len(in_flight))
        await asyncio.sleep(0.001)
        in_flight.remove(item)

    await for_each(process_item, range(20), limit=2)
    assert len(peak_counts) == 20
    assert max(peak_counts) == 2


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt, asyncio.CancelledError])
async def test_for_each_propagates_exception_and_cancels_other_items(error_type):
    cancelled = []

    async def process_item(item):
        if item == 1:
            raise error_type
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(item)

    with pytest.raises(error_type):
        await for_each(process_item, range(5), limit=2)
    assert cancelled == [0]
