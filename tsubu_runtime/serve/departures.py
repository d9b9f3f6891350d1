"""Stops work whose client has left."""

import asyncio
from collections.abc import Awaitable

from starlette.requests import ClientDisconnect
from starlette.types import Receive


async def while_connected[Result](receive: Receive, work: Awaitable[Result]) -> Result:
    """Cancels the work, and raises `ClientDisconnect`, if the connection closes first. The body must have been read."""

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(departure())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
        del work, working  # a failure's traceback leads back here, and the cycle would keep its pictures in memory
