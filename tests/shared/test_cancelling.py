import asyncio
from contextlib import suppress

from shared.system.tasks import cancel


async def test_a_task_that_is_cancelled_while_it_ends_its_own_tasks_leaves_none_running():
    async def stubborn():
        for _ in range(2):
            with suppress(asyncio.CancelledError):  # As `wait_for` does in Python 3.11, inside redis-py.
                await asyncio.Event().wait()
        await asyncio.Event().wait()

    child = asyncio.create_task(stubborn())
    parent = asyncio.create_task(cancel(child))
    await asyncio.sleep(0)
    await cancel(parent)
    ended = child.done(), parent.cancelled()
    await cancel(child)
    assert ended == (True, True)
