"""The part of a manifest that says what each stage takes and gives, and how the loop ties the stages together."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

type Shape = tuple[int, ...]
Column = Annotated[int, Field(ge=0, lt=2**10)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Port(Record):
    """An input or output of a stage."""

    axes: Annotated[tuple[Annotated[int, Field(ge=1, le=2**16)] | str, ...], Field(min_length=1, max_length=8)]
    """A size, or a name. Within a stage, and across those of the loop, a name has one size."""
    dtype: Literal["float32", "int32"] = "float32"
    indexes: str | None = None
    """The axis whose positions its values are."""
    default: float | str | None = None
    """For an input that nothing supplies: the value of every element, or the name of a tensor that stands in."""

    def shape(self, sizes: Mapping[str, int]) -> Shape:
        return tuple(axis if isinstance(axis, int) else sizes[axis] for axis in self.axes)


class Stage(Record):
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    split: str | None = None
    """A leading axis whose items don't affect each other, so that a back end may run them apart."""
    blend: tuple[str, str, str] | None = None
    """How the items' outputs are put together if not side by side: from one input's items, to another's, by a third.

    Only format 1 has it. It keeps the pictures that its bundles gave when their rows ran apart.
    """

    @model_validator(mode="after")
    def _names_its_own(self) -> Self:
        if self.split and not any(port.axes[0] == self.split for port in self.inputs.values()):
            raise ValueError("it is split along an axis that no input starts with")
        if not set(self.blend or ()) <= self.inputs.keys():
            raise ValueError("it blends by an input that it lacks")
        return self

    def sizes(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """Of the named axes, from the inputs that are among `shapes`."""
        return {
            axis: size
            for name, port in self.inputs.items()
            for axis, size in zip(port.axes, shapes.get(name, ()), strict=False)
            if isinstance(axis, str)
        }


def with_defaults(stage: Stage, tensors: Mapping[str, np.ndarray], in_loop: Sequence[Stage]) -> dict[str, np.ndarray]:
    """Adds a value for each of the stage's inputs that has a default and lacks one. `in_loop` give the sizes."""
    lacking = {name: port for name, port in stage.inputs.items() if name not in tensors}
    found = {**tensors} | {
        name: tensors[port.default] for name, port in lacking.items() if isinstance(port.default, str)
    }
    shapes = {name: array.shape for name, array in found.items()}
    sizes = {axis: size for each in in_loop for axis, size in each.sizes(shapes).items()}
    filled = {name: port for name, port in lacking.items() if isinstance(port.default, float)}
    return found | {name: np.full(port.shape(sizes), port.default, port.dtype) for name, port in filled.items()}


class Loop(Record):
    """Stages find their inputs by name, among the host's tensors and the outputs of the stages before them."""

    columns: dict[str, Column | tuple[Column, Column]]
    """The tensors that the host cuts from a schedule: one column, or those from a first up to a last."""
    before: tuple[str, ...]
    """Stages that run once."""
    body: Annotated[tuple[str, ...], Field(min_length=1)]
    """The stages of one evaluation."""
    carried: dict[str, str]
    """For inputs of the body, the output that each becomes in the next evaluation."""
    scanned: dict[str, str] = Field(default_factory=dict)
    """For inputs of the body, the table whose row i each is in evaluation i."""
    result: str
    """The carried tensor that ends as the picture's patches."""
    progress: str | None = None
    """The carried tensor that says how far each image is. With none, there is one evaluation for each row."""
    estimate: str | None = None
    """The output of the body that predicts the result."""

    @model_validator(mode="after")
    def _reads_what_it_carries(self) -> Self:
        if not {self.result, self.progress or self.result} <= self.carried.keys():
            raise ValueError("its result and its progress must be carried")
        return self

    @property
    def width(self) -> int:
        """The fewest columns that a schedule can have."""
        return max((place + 1 if isinstance(place, int) else place[1] for place in self.columns.values()), default=0)

    def check(self, stages: Mapping[str, Stage]) -> None:
        inputs = {name: port for stage in self.body for name, port in stages[stage].inputs.items()}
        outputs = {name: port for stage in self.body for name, port in stages[stage].outputs.items()}
        for name, output in self.carried.items():
            if name in outputs or name not in inputs or output not in outputs:
                raise ValueError(f"the loop can't carry {output} into {name}")
            if (inputs[name].axes, inputs[name].dtype) != (outputs[output].axes, outputs[output].dtype):
                raise ValueError(f"the loop's {output} doesn't fit its {name}")
        if self.estimate and (self.estimate not in outputs or outputs[self.estimate].axes != inputs[self.result].axes):
            raise ValueError("the loop's estimate must be an output of its body, with the result's axes")
        if self.progress and inputs[self.progress].axes[1:] != (3,):
            raise ValueError("the loop's progress must be three numbers for each image")
