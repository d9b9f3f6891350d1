"""The same app as a Ray Serve deployment. Ray places, balances and replaces the replicas. Needs the `ray` extra."""

from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter
from ray import serve

from tsubu_runtime.errors import BackendError
from tsubu_runtime.serve.app import create_app
from tsubu_runtime.serve.service import Service, Settings


class Replica:
    """Ray sends it requests once the constructor, and so the warm-up, has finished."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        self._service = Service(settings)
        await self._service.start()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service)

    async def check_health(self) -> None:
        if not self._service.alive:
            raise BackendError("the engine keeps failing; replace this replica")


def build(args: dict[str, Any]) -> serve.Application:
    """The config file's `import_path`. Its `args` are the fields of `Settings`."""
    deployment = serve.deployment(name="tsubu")(serve.ingress()(Replica))
    return deployment.bind(TypeAdapter(Settings).validate_python(args))
