"""The routes."""

import asyncio
from collections.abc import Coroutine
from importlib import resources
from typing import Any

import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from tsubu_runtime import __version__
from tsubu_runtime.bundle.manifest import MANIFEST
from tsubu_runtime.request.jobs import format_sizes
from tsubu_runtime.serve import errors, images, links
from tsubu_runtime.serve.errors import Refusal
from tsubu_runtime.serve.middleware import ASSETS, CLIENT_LEFT, GENERATIONS, Guard, Metering
from tsubu_runtime.serve.schema import ErrorResponse, ImageRequest, ImageResponse, Model, ModelList
from tsubu_runtime.serve.service import Service, api_key


def create_app(service: Service) -> FastAPI:
    """The caller starts and drains the service."""
    app = FastAPIOffline(
        title="tsubu",
        summary="OpenAI's images API for the tsubuDiT models.",
        version=__version__,
        redoc_url=None,
        static_url=ASSETS,
        swagger_ui_parameters={"validatorUrl": None},
        # FastAPI would otherwise report to any OpenTelemetry exporter that the process or its environment sets up.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={"default": {"model": ErrorResponse, "description": "A failure"}},
    )
    errors.install(app)
    app.add_middleware(Guard, key=api_key(), allow_anonymous=service.settings.allow_anonymous)
    app.add_middleware(Metering, metrics=service.metrics)
    keyed = [Depends(HTTPBearer(auto_error=False))]  # for the docs; `Guard` checks the key
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    created = int((service.bundle.folder / MANIFEST).stat().st_mtime)

    def served() -> Model:
        sizes = [format_sizes([size]) for size in service.plan.sizes]
        return Model(id=service.bundle.manifest.model.name, created=created, sizes=sizes, **service.identity)

    @app.post(GENERATIONS, response_model=ImageResponse, dependencies=keyed)
    async def generate_images(body: ImageRequest, request: Request) -> Response:
        """A full queue gives 429 with `Retry-After`. Closing the connection cancels the work."""
        root = service.public_root or str(request.base_url).rstrip("/")
        return await _while_connected(request, images.generate(service, body, root))

    @app.head(links.FILES + "/{name}", include_in_schema=False)
    @app.get(links.FILES + "/{name}", response_class=Response)
    async def download_image(name: str) -> Response:
        """Where a picture's `url` leads."""
        content = await service.store.fetch(name)
        if content is None:
            message = f"there is no such picture, as a link lasts {links.LIFETIME // 60} minutes at most"
            raise Refusal(404, "image_not_found", f"{message}; ask for it again with its seed")
        return Response(content, media_type=f"image/{name.rpartition('.')[2]}", headers={"Cache-Control": "no-store"})

    @app.get("/v1/models", dependencies=keyed)
    async def list_models() -> ModelList:
        return ModelList(data=[served()])

    @app.get("/v1/models/{name}", dependencies=keyed)
    async def get_model(name: str) -> Model:
        model = served()
        if name != model.id:
            raise Refusal(404, "model_not_found", f"this server has only the model {model.id}", "model")
        return model

    @app.get("/healthz")
    async def liveness() -> dict[str, str]:
        """503 when the engine keeps failing, and the process should be restarted."""
        if not service.alive:
            raise Refusal(503, "engine_failed", "the engine keeps failing; restart the server")
        return {"status": "alive"}

    @app.get("/readyz")
    async def readiness() -> dict[str, str]:
        """503 until the warm-up has run, and again from SIGTERM on."""
        if not service.ready:
            raise Refusal(503, "unavailable", "the server is starting or stopping")
        return {"status": "ready"}

    @app.get("/metrics", dependencies=keyed, response_class=Response)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/", include_in_schema=False)
    async def home() -> HTMLResponse:
        return HTMLResponse(page)

    return app


async def _while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    async def departure() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(departure())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else Response(status_code=CLIENT_LEFT)
    finally:
        working.cancel()
        watching.cancel()
