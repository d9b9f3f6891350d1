"""`tsubu-export`."""

from tsubu_export.cli import bench, build, compare, doctor, inspect, onnx, pack, verify
from tsubu_runtime.cli import console

app = console.make_app()
app.info.no_args_is_help = False


@app.callback()
def _options(version: console.Version = False) -> None:
    """Turns a tsubuDiT release into verified engines."""


app.command()(build.build)
app.command()(verify.verify)
app.command()(inspect.inspect)
app.command()(compare.compare)
app.command()(pack.pack)
app.command()(bench.bench)
app.command()(onnx.onnx)
app.command()(doctor.doctor)
