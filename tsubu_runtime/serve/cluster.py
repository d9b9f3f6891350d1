"""The same app as a Ray Serve deployment. Ray places, balances and replaces the replicas. Needs the `ray` extra."""

import asyncio
from typing import Any

import ray
from fastapi import FastAPI
from pydantic import TypeAdapter
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.config import DeploymentActorConfig

from tsubu_runtime.batching import Unavailable
from tsubu_runtime.errors import BackendError
from tsubu_runtime.serve.app import create_app
from tsubu_runtime.serve.links import MemoryStore
from tsubu_runtime.serve.service import Service, Settings

_STORE = "pictures"


class SharedStore:
    """The deployment's one `MemoryStore`, as a download may reach any replica."""

    async def keep(self, files: list[bytes], suffix: str) -> list[str]:
        return await self._call("keep", files, suffix)

    async def fetch(self, name: str) -> bytes | None:
        return await self._call("fetch", name)

    async def _call(self, method: str, *arguments: object) -> Any:
        try:
            # Ray replaces an actor that dies, and a handle would stay with the dead one.
            actor = await asyncio.to_thread(serve.get_deployment_actor, _STORE)
            return await getattr(actor, method).remote(*arguments)
        except (ValueError, RayActorError) as error:
            raise Unavailable("the store of linked pictures is restarting; try again shortly") from error


class Replica:
    """Ray sends it requests once the constructor, and so the warm-up, has finished."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        self._service = Service(settings, SharedStore())
        await self._service.start()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service)

    async def check_health(self) -> None:
        if not self._service.alive:
            raise BackendError("the engine keeps failing; replace this replica")


def build(args: dict[str, Any]) -> serve.Application:
    """The config file's `import_path`. Its `args` are the fields of `Settings`."""
    store = DeploymentActorConfig(name=_STORE, actor_class=ray.remote(MemoryStore), actor_options={"num_cpus": 0})
    deployment = serve.deployment(name="tsubu", deployment_actors=[store])(serve.ingress()(Replica))
    return deployment.bind(TypeAdapter(Settings).validate_python(args))
