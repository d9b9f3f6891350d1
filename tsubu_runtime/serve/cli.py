"""`tsubu-serve`."""

from tsubu_runtime.process.interrupts import exit_on_interrupt

with exit_on_interrupt():
    import logging
    from typing import Annotated

    import typer

    from tsubu_runtime.backends import libraries
    from tsubu_runtime.batching import MAX_QUEUE
    from tsubu_runtime.cli import console
    from tsubu_runtime.cli.downloads import show_download
    from tsubu_runtime.pipeline import Pipeline

app = console.make_app()


@app.command()
def serve(
    engines: console.Engines = None,
    backend: Annotated[str, typer.Option(help="auto, tensorrt, cuda, openvino or cpu.")] = "auto",
    threads: Annotated[
        int | None, typer.Option(min=1, help="The most cores that the engine uses. Default: all that it may.")
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs TSUBU_API_KEY or --allow-anonymous.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")] = 8000,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most pictures waiting or running; past it, 429.")
    ] = MAX_QUEUE,
    max_batch: Annotated[
        int | None, typer.Option(min=1, help="The most pictures in a batch. Default: the bundle's.")
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="With no API key, answer anyone who can reach the address.")
    ] = False,
    fit_sizes: Annotated[
        bool, typer.Option("--fit-sizes", help="For a size that is no bucket, draw the nearest one and resize it.")
    ] = False,
    public_url: Annotated[
        str | None, typer.Option(help="The address that links start with, behind a proxy. Default: the request's.")
    ] = None,
    version: console.Version = False,
) -> None:
    """Serves OpenAI's images API. With TSUBU_API_KEY set, clients must send that key."""
    for module in ("fastapi", "fastapi_offline", "prometheus_client", "python_multipart", "uvicorn"):
        libraries.require(module, "serve")
    from tsubu_runtime.serve.middleware import access_log
    from tsubu_runtime.serve.server import Server, listen
    from tsubu_runtime.serve.service import Service, Settings

    lines = logging.StreamHandler()
    lines.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    access_log.addHandler(lines)
    access_log.setLevel(logging.INFO)

    settings = Settings(
        engines=engines,
        backend=backend,
        threads=threads,
        max_queue=max_queue,
        max_batch=max_batch,
        allow_anonymous=allow_anonymous,
        fit_sizes=fit_sizes,
        public_url=public_url,
    )
    with listen(host, port, allow_anonymous) as listener:
        service = Service(settings, progress=show_download)
        address, port, *_ = listener.getsockname()
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        console.errors.print(f"loading {service.bundle.name} for {url}")

        def announce(pipe: Pipeline) -> None:
            console.errors.print(f"ready at {url}, on {pipe.backend} ({pipe.precision}, {pipe.device})")
            if pipe.cost:
                console.errors.print(f"in {pipe.precision}, {pipe.cost}")

        Server(service, announce).run([listener])


def main() -> None:
    console.launch(app)
