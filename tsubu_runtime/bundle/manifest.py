"""The schema of a bundle's `manifest.json`. The export side writes it; both runtimes read it."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import FailFast, Field, model_validator

from tsubu_runtime.bundle.contract import Loop, Record, Stage
from tsubu_runtime.bundle.guide import GENERAL_EXAMPLES, Guide

MANIFEST = "manifest.json"
KIND = "tsubu-bundle"
FORMAT = 2
MAX_TOKENS = 96
PATCH = 32  # pixels on each side of one DiT token

BackendName = Literal["tensorrt", "cuda", "openvino", "cpu"]
Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
TableType = Literal["float32", "bfloat16", "int32", "int8"]
SizeRounding = Literal["float64", "float32", "float16", "bfloat16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
EIGHT_BITS: tuple[Precision, ...] = ("int8", "fp8")
BACKENDS: tuple[BackendName, ...] = get_args(BackendName)

MAX_BYTES = 2**20
"""Of the manifest's file. That of a real bundle has under a tenth of this."""

# The upper ends are those of the C++ runtime's types.
PositiveInt = Annotated[int, Field(ge=1, lt=2**31)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63)]

Size = tuple[PositiveInt, PositiveInt]
"""(width, height) in pixels."""

BundlePath = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*(/[A-Za-z0-9][A-Za-z0-9._-]*)*$")]
"""No component starts with a dot or a slash, so a path can't leave the bundle."""


class File(Record):
    size: NonNegativeInt
    xxh3: str


class Table(Record):
    """A little-endian, row-major array inside a file."""

    file: BundlePath
    offset: NonNegativeInt
    dtype: TableType
    shape: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=8), FailFast()]

    def require(self, name: str, dtype: str, *shape: int) -> None:
        """An axis of -1 may have any length."""
        fits = len(shape) == len(self.shape) and all(n in (-1, m) for n, m in zip(shape, self.shape, strict=True))
        if self.dtype != dtype or not fits:
            raise ValueError(f"the type or shape of {name} doesn't fit")


class Embeddings(Table):
    """In BF16; or in INT8, with a scale for each row."""

    scales: Table | None = None

    @model_validator(mode="after")
    def _tables_fit(self) -> Self:
        self.require("embeddings", "int8" if self.scales else "bfloat16", -1, -1)
        if self.scales:
            self.scales.require("scales", "float32", self.shape[0], 1)
        return self


class Sampler(Record):
    """The schedule for n steps is `rows[starts[n]:starts[n + 1]]`."""

    label: str
    rows: Table
    starts: Table

    @model_validator(mode="after")
    def _tables_fit(self) -> Self:
        self.rows.require("rows", "float32", -1, -1)
        self.starts.require("starts", "int32", -1)
        return self


class Bucket(Record):
    width: PositiveInt
    height: PositiveInt
    cos: Table
    sin: Table

    @model_validator(mode="after")
    def _tables_fit(self) -> Self:
        if self.width % PATCH or self.height % PATCH:
            raise ValueError(f"its sides must be multiples of {PATCH}")
        self.cos.require("cos", "float32", 1, 1, self.width * self.height // PATCH**2, -1)
        self.sin.require("sin", "float32", *self.cos.shape)
        return self


class Limits(Record):
    max_batch: Annotated[int, Field(ge=1, le=2**16)]
    min_steps: PositiveInt = 2
    max_steps: Annotated[int, Field(ge=1, le=2**14)] = 250
    max_guidance: float = 100.0
    max_prompt_characters: Annotated[int, Field(ge=1, le=2**24)] = 20_000
    max_images: Annotated[int, Field(ge=1, le=2**16)] = 10_000
    max_original_side: PositiveInt = 65_536


class Toolchain(Record):
    """What a TensorRT engine was built with, and for."""

    library: str
    version: str
    gpu_arch: str


class Probe(Record):
    """One run of one stage in FP32 PyTorch."""

    stage: str
    label: str
    inputs: dict[str, Table]
    outputs: dict[str, Table]
    limits: dict[str, dict[str, float]]
    """By precision, the largest relative L2 distance allowed for each output."""

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if not all(limits.keys() <= self.outputs.keys() for limits in self.limits.values()):
            raise ValueError("it needs an output for each limit")
        return self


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
    tolerance: float = 0.0
    seed: NonNegativeInt
    patches: Table
    """The final state, [H/32 * W/32, 128]."""
    limits: dict[str, float]


class Cost(Record):
    """How near a target's pictures came to those of FP32 PyTorch, on prompts that its calibration didn't see."""

    psnr: float
    """The median, in dB."""
    worst_psnr: float
    least_psnr: float
    """What the median had to reach."""
    simulated: bool
    """Whether PyTorch's simulation drew them, since the target is for another machine."""

    def __str__(self) -> str:
        where = ", in PyTorch's simulation" if self.simulated else ""
        return f"pictures are {self.psnr:.1f} dB from FP32 (the worst {self.worst_psnr:.1f}){where}"


class EightBits(Record):
    """What only an eight-bit target has. Its probes and calls are those of PyTorch's simulation of it."""

    embeddings: Embeddings
    probes: Annotated[tuple[Probe, ...], Field(min_length=1), FailFast()]
    calls: Annotated[tuple[Call, ...], FailFast()]
    spared: dict[str, tuple[str, ...]]
    """For each stage in eight bits, the layers that measuring kept out of them."""
    held_out: Annotated[tuple[str, ...], Field(min_length=1), FailFast()]
    """The prompts of its cost."""
    cost: Cost | None = None
    calibration: BundlePath | None = None
    """What `verify` makes the simulation from. No runtime reads it, and a pack leaves it out."""

    @property
    def files(self) -> set[str]:
        tables = [self.embeddings, *(call.patches for call in self.calls)]
        tables += [table for probe in self.probes for table in (*probe.inputs.values(), *probe.outputs.values())]
        return {table.file for table in tables} | ({self.calibration} if self.calibration else set())


class StageFiles(Record):
    files: Annotated[tuple[BundlePath, ...], Field(min_length=1), FailFast()]
    """The file to load, then the files that it refers to."""
    precision: Precision


class Target(Record):
    """One way to run the bundle."""

    backend: BackendName
    precision: Precision
    """That of its step, by which it is chosen and its whole calls are judged."""
    stages: dict[str, StageFiles]
    engine: Toolchain | None = None
    verified_on: Annotated[tuple[str, ...], FailFast()] = ()
    """Fingerprints under which the build checked it. Anywhere else the runtime checks the probes first."""
    spare: bool = False
    """Whether it only came along with the target that a build was for. It means nothing to a runtime."""
    eight_bits: EightBits | None = None

    @property
    def label(self) -> str:
        return " ".join([self.backend, self.precision, *([self.engine.gpu_arch] if self.engine else [])])

    @property
    def files(self) -> set[str]:
        own = self.eight_bits.files if self.eight_bits else set()
        return own | {name for stage in self.stages.values() for name in stage.files}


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
    licences: tuple[BundlePath, ...] = ()


class Manifest(Record):
    kind: Literal["tsubu-bundle"] = "tsubu-bundle"
    format: Literal[1, 2] = 2
    """That of the file. An older one has been migrated by the time that it is read as this."""
    built_by: str | None = None
    """The version of tsubu."""
    model: Model
    guide: Guide | None = None
    limits: Limits
    tokenizer: BundlePath
    eos_id: NonNegativeInt
    embeddings: Embeddings
    empty_hidden: Table
    boundary_mean: Table
    preview: Table | None = None
    """[channels + 1, y, x, 3]: what each channel adds to the colours of a latent cell, and then those at zero."""
    buckets: Annotated[tuple[Bucket, ...], Field(min_length=1), FailFast()]
    """The first is the default."""
    samplers: dict[str, Sampler]
    size_rounding: SizeRounding = "float64"
    tolerance: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The default of a call."""
    stages: dict[str, Stage]
    loop: Loop
    targets: Annotated[tuple[Target, ...], Field(min_length=1), FailFast()]
    """Fastest first."""
    probes: Annotated[tuple[Probe, ...], Field(min_length=1), FailFast()]
    calls: Annotated[tuple[Call, ...], FailFast()] = ()
    files: dict[BundlePath, File]
    skipped: tuple[str, ...] = Field(default=(), exclude=True)
    """What the file has that only a later tsubu can read."""

    @property
    def needed_stages(self) -> tuple[str, ...]:
        """Those of every picture. Any other is optional: a target may lack it, and it loads on first use."""
        return tuple(dict.fromkeys(["encoder", *self.loop.before, *self.loop.body, "decoder"]))

    @property
    def examples(self) -> tuple[str, ...]:
        """Prompts to start from."""
        return self.guide.examples if self.guide else GENERAL_EXAMPLES

    def hint(self, prompt: str) -> str | None:
        """What to tell a user whose prompt has nothing that the model knows."""
        return self.guide.hint(prompt) if self.guide else None

    @property
    def has_previews(self) -> bool:
        return bool(self.preview and self.loop.estimate)

    def embeddings_for(self, target: Target) -> Embeddings:
        return (target.eight_bits or self).embeddings

    def probes_for(self, target: Target) -> tuple[Probe, ...]:
        """Each applies where it has a limit for its stage's precision."""
        return self.probes + (target.eight_bits.probes if target.eight_bits else ())

    def calls_for(self, target: Target) -> list[Call]:
        return [call for call in (target.eight_bits or self).calls if target.precision in call.limits]

    def takes(self, tensor: str) -> bool:
        """Whether the loop makes any use of one of the host's tensors."""
        return any(tensor in self.stages[stage].inputs for stage in (*self.loop.before, *self.loop.body))

    @model_validator(mode="after")
    def _has_every_stage(self) -> Self:
        for stage in self.needed_stages:
            if stage not in self.stages:
                raise ValueError(f"it doesn't declare the {stage} stage")
            for target in self.targets:
                if stage not in target.stages:
                    raise ValueError(f"the {target.backend} target lacks a stage, the {stage}")
        self.loop.check(self.stages)
        return self

    @model_validator(mode="after")
    def _can_be_checked(self) -> Self:
        for target in self.targets:
            if not any(target.precision in probe.limits for probe in self.probes_for(target)):
                raise ValueError(f"it has no probe for {target.precision}")
        return self

    @model_validator(mode="after")
    def _tables_fit(self) -> Self:
        for target in self.targets:
            own = self.embeddings_for(target)
            own.require("embeddings", own.dtype, *self.embeddings.shape)
        self.empty_hidden.require("empty_hidden", "float32", 1, self.embeddings.shape[1])
        self.boundary_mean.require("boundary_mean", "float32", -1)
        if self.preview:
            self.preview.require("preview", "float32", self.boundary_mean.shape[0] + 1, -1, -1, 3)
        if self.eos_id >= self.embeddings.shape[0]:
            raise ValueError("eos_id has no embedding")
        if any(sampler.rows.shape[1] < self.loop.width for sampler in self.samplers.values()):
            raise ValueError("a sampler lacks a column that the loop names")
        return self
