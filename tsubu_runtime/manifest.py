"""The schema of a bundle's `manifest.json`. The export side writes it; both runtimes read it."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

MANIFEST = "manifest.json"
KIND = "tsubu-bundle"
FORMAT = 1
MAX_TOKENS = 96
PATCH = 32  # pixels on each side of one DiT token

Stage = Literal["encoder", "conditioner", "step", "decoder"]
BackendName = Literal["tensorrt", "cuda", "openvino", "cpu"]
Precision = Literal["fp32", "fp16", "bf16"]
SizeRounding = Literal["float64", "float32", "float16", "bfloat16"]
STAGES: tuple[Stage, ...] = get_args(Stage)
BACKENDS: tuple[BackendName, ...] = get_args(BackendName)

Size = tuple[PositiveInt, PositiveInt]
"""(width, height) in pixels."""

BundlePath = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*(/[A-Za-z0-9][A-Za-z0-9._-]*)*$")]
"""No component starts with a dot or a slash, so a path can't leave the bundle."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class File(Record):
    size: NonNegativeInt
    xxh3: str


class Table(Record):
    """A little-endian, row-major array inside a file."""

    file: BundlePath
    offset: NonNegativeInt
    dtype: Literal["float32", "bfloat16", "int32"]
    shape: tuple[PositiveInt, ...]


class Sampler(Record):
    """The schedule for n steps is `rows[starts[n]:starts[n + 1]]`."""

    label: str
    rows: Table
    starts: Table


class Bucket(Record):
    width: PositiveInt
    height: PositiveInt
    cos: Table
    sin: Table


class Limits(Record):
    max_batch: PositiveInt
    min_steps: PositiveInt = 2
    max_steps: PositiveInt = 250
    max_guidance: float = 100.0
    max_prompt_characters: PositiveInt = 20_000
    max_images: PositiveInt = 10_000
    max_original_side: PositiveInt = 65_536


class Engine(Record):
    """What a TensorRT engine was built with, and for."""

    library: str
    version: str
    gpu_arch: str


class Target(Record):
    """One way to run the bundle."""

    backend: BackendName
    precision: Precision
    stages: dict[Stage, tuple[BundlePath, ...]]
    """The file to load, then the files that it refers to."""
    engine: Engine | None = None
    verified_on: tuple[str, ...] = ()
    """Fingerprints under which the build checked it. Anywhere else the runtime checks the probes first."""


class Probe(Record):
    """One run of one stage in FP32 PyTorch."""

    stage: Stage
    label: str
    inputs: dict[str, Table]
    outputs: dict[str, Table]
    limits: dict[Precision, dict[str, float]]
    """The largest relative L2 distance allowed for each output."""


class Call(Record):
    """One picture's way from its text to the sampler's final state, in FP32 PyTorch."""

    prompt: str
    negative_prompt: str
    size: Size
    original_size: Size
    crop_left: NonNegativeInt
    steps: PositiveInt
    sampler: str
    guidance: float
    seed: NonNegativeInt
    patches: Table
    """The final state, [H/32 * W/32, 128]."""
    limits: dict[Precision, float]


class Model(Record):
    name: str
    snapshot: int
    hash: str
    digests: dict[str, str]
    source: dict[str, Any]
    """Where the build found the release. Only `verify` and `bench` go back there."""
    proof: dict[str, Any] | None = None
    """The evidence that the weights were read rightly, or why there is none."""
    reading: BundlePath | None = None
    """The file that says how they were read."""


class Manifest(Record):
    kind: Literal["tsubu-bundle"] = "tsubu-bundle"
    format: Literal[1] = 1
    model: Model
    limits: Limits
    tokenizer: BundlePath
    eos_id: NonNegativeInt
    embeddings: Table
    empty_hidden: Table
    boundary_mean: Table
    buckets: Annotated[tuple[Bucket, ...], Field(min_length=1)]
    """The first is the default."""
    samplers: dict[str, Sampler]
    size_rounding: SizeRounding = "float64"
    targets: Annotated[tuple[Target, ...], Field(min_length=1)]
    """Fastest first."""
    probes: Annotated[tuple[Probe, ...], Field(min_length=1)]
    calls: tuple[Call, ...] = ()
    files: dict[BundlePath, File]

    @model_validator(mode="after")
    def _has_every_stage(self) -> Self:
        for target in self.targets:
            if not all(target.stages.get(stage) for stage in STAGES):
                raise ValueError(f"the {target.backend} target lacks a stage")
        return self
