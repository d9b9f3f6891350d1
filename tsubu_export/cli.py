"""`tsubu-export`."""

from tsubu_runtime.interrupts import exit_on_interrupt

with exit_on_interrupt():
    import os

    from tsubu_export.commands import bench, build, doctor, inspect, onnx, verify
    from tsubu_runtime import console

app = console.make_app()
app.info.no_args_is_help = False


@app.callback()
def _options(version: console.Version = False) -> None:
    """Turns a tsubuDiT release into verified engines."""


app.command()(build.build)
app.command()(verify.verify)
app.command()(inspect.inspect)
app.command()(bench.bench)
app.command()(onnx.onnx)
app.command()(doctor.doctor)


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its advice on speed is about code that only checks ours
    console.launch(app)
