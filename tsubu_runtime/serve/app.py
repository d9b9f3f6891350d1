"""The routes."""

import asyncio
from functools import partial

import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from tsubu_runtime import __version__
from tsubu_runtime.bundle.guide import GENERAL_EXAMPLES
from tsubu_runtime.bundle.manifest import MANIFEST
from tsubu_runtime.request.jobs import format_sizes
from tsubu_runtime.serve import errors, images, links, openapi, orders, page
from tsubu_runtime.serve.departures import while_connected
from tsubu_runtime.serve.errors import Refusal
from tsubu_runtime.serve.events import EventStream
from tsubu_runtime.serve.middleware import EDITS, GENERATIONS, VARIATIONS, Guard, Metering
from tsubu_runtime.serve.schema import (
    EditRequest,
    ErrorResponse,
    ImageRequest,
    ImageResponse,
    Model,
    ModelList,
    VariationRequest,
)
from tsubu_runtime.serve.service import Service, api_key
from tsubu_runtime.serve.uploads import Uploads


def create_app(service: Service) -> FastAPI:
    """The caller starts and drains the service."""
    manifest, key = service.bundle.manifest, api_key()
    # Anyone may read the docs, so those of a server with a key say nothing of its model.
    guide = None if key else manifest.guide
    examples = GENERAL_EXAMPLES if key else manifest.examples
    app = FastAPIOffline(
        title="tsubu",
        summary="OpenAI's images API for the tsubuDiT models.",
        description=openapi.as_markdown(guide.about) if guide else "",
        version=__version__,
        docs_url=None,  # `page` has it
        redoc_url=None,
        servers=[{"url": "."}],  # beside openapi.json, whatever path a proxy gives that
        static_url=page.DOCS_ASSETS,
        # FastAPI would otherwise report to any OpenTelemetry exporter that the process or its environment sets up.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={"default": {"model": ErrorResponse, "description": "A failure"}},
    )
    errors.install(app)
    app.add_middleware(Guard, key=key, allow_anonymous=service.settings.allow_anonymous)
    app.add_middleware(Metering, metrics=service.metrics)
    keyed = [Depends(HTTPBearer(auto_error=False))]  # for the docs; `Guard` checks the key
    created = int((service.bundle.folder / MANIFEST).stat().st_mtime)
    uploads = Uploads()
    service.metrics.upload_bytes.set_function(lambda: uploads.held)
    for_pictures = partial(
        app.post,
        response_model=ImageResponse,
        responses={200: {"content": {EventStream.media_type: {}}, "description": "Pictures, or with `stream` events"}},
        dependencies=keyed,
    )

    def served() -> Model:
        return Model(
            id=manifest.model.name,
            created=created,
            about=manifest.guide.about if manifest.guide else None,
            examples=list(manifest.examples),
            sizes=[format_sizes([size]) for size in service.plan.sizes],
            fit_sizes=service.settings.fit_sizes,
            can_edit=service.plan.can_edit,
            tolerance=manifest.tolerance,
            cost=service.cost,
            **service.identity,
        )

    async def reply(order: orders.Order, request: Request) -> Response:
        if order.stream:
            return EventStream(service, order)
        root = service.public_root or str(request.base_url).rstrip("/")
        return await while_connected(request.receive, images.respond(service, order, root))

    @for_pictures(GENERATIONS, openapi_extra=openapi.generation(examples))
    async def generate_images(body: ImageRequest, request: Request) -> Response:
        """A full queue gives 429 with `Retry-After`. Closing the connection cancels the work."""
        return await reply(await asyncio.to_thread(orders.generation, service, body), request)

    @for_pictures(EDITS, openapi_extra=openapi.upload(EditRequest, examples[0]))
    async def edit_image(request: Request) -> Response:
        """Repaints what the mask marks or, without one, the whole image. Links and file ids are never fetched."""
        return await reply(await uploads.read(request, EditRequest, partial(orders.edit, service)), request)

    @for_pictures(VARIATIONS, openapi_extra=openapi.upload(VariationRequest, ""))
    async def vary_image(request: Request) -> Response:
        """An edit of the whole image, which needs no prompt."""
        return await reply(await uploads.read(request, VariationRequest, partial(orders.edit, service)), request)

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

    app.include_router(page.routes())
    return app
