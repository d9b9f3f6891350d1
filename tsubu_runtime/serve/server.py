"""One process on one address, under uvicorn."""

import asyncio
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from tsubu_runtime.errors import RequestError
from tsubu_runtime.pipeline import Pipeline
from tsubu_runtime.serve.app import create_app
from tsubu_runtime.serve.middleware import is_loopback
from tsubu_runtime.serve.service import KEY_VARIABLE, Service, api_key


def listen(host: str, port: int, allow_anonymous: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (is_loopback(str(address[0])) or api_key() or allow_anonymous):
            raise RequestError(
                f"other machines can reach {host}, so set {KEY_VARIABLE} to a secret that clients must send, "
                "or pass --allow-anonymous"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise RequestError(f"can't listen on {host!r} port {port} ({error}); choose another --host or --port") from None
    # Connections inherit it. Without it, a short body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """Answers probes while the model loads and while it drains."""

    def __init__(self, service: Service, on_ready: Callable[[Pipeline], None]) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_level="warning",
            access_log=False,  # it would log query strings
            proxy_headers=True,  # for https in links, when a proxy on this machine sends X-Forwarded-Proto
            server_header=False,
            http="h11",  # the same whatever else is installed
            loop="asyncio",
            ws="none",
            timeout_keep_alive=75,  # past the 60 s after which load balancers drop an idle connection
            timeout_graceful_shutdown=30,  # for slow clients, counted from the last picture
        )
        super().__init__(config)
        self._service, self._on_ready = service, on_ready

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        starting = asyncio.create_task(self._start())
        await super().serve(sockets)
        if not starting.cancel():
            starting.result()

    async def _start(self) -> None:
        try:
            self._on_ready(await self._service.start())
        except Exception:
            self.should_exit = True
            raise

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it lets a clean stop end with status 0. A further Ctrl-C ends the process at once."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._service.drain()
        await super().shutdown(sockets)
