"""The start and update stages, which are all that a sampler does, and the loop that runs them around the step.

Each image has its own `place`: the row of the schedule that its next evaluation is for. All of this is FP32.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from tsubu_export.graphs.builder import BOOL, FLOAT, INT32, Graph, Shape, Value
from tsubu_export.graphs.dialect import Dialect
from tsubu_export.graphs.schedules import COLUMNS
from tsubu_runtime.bundle.contract import Loop

_CARRIED = ("state", "previous", "has_previous", "place", "time", "progress")

LOOP = Loop(
    columns={"times": COLUMNS.index("time"), "schedule": (0, len(COLUMNS))},
    before=("conditioner", "start"),
    body=("step", "update"),
    carried={name: f"next_{name}" for name in _CARRIED},
    result="state",
    progress="progress",
    estimate="estimate",
)


@dataclass(frozen=True)
class _Edit:
    """The straight way from each image's noise to its source picture, and the values that are kept on it."""

    noise: Value  # [B, N, 128], like the others
    source: Value
    kept: Value

    @classmethod
    def declare(cls, graph: Graph, shape: Shape) -> "_Edit":
        """By default the way leads nowhere and nothing is kept, which is plain sampling."""
        noise, source = graph.input("noise", shape), graph.input("source", shape, default="noise")
        return cls(noise, source, _less(0, graph.input("kept", shape, default=0.0)))

    def at(self, time: Value) -> Value:
        return self.noise + time * (self.source - self.noise)

    def free_length(self, x: Value) -> Value:
        """Each image's L2 norm, [B, 1, 1]. Kept values have no error, and would hide that of a small mask's."""
        free = _choose(self.kept, x.graph.constant(0, FLOAT), x)
        return (free * free).op("ReduceSum", [1, 2]).op("Sqrt")


@dataclass(frozen=True)
class _Walk:
    """Where each image is. Its own numbers are [B, 1, 1], to broadcast over the state [B, N, 128]."""

    schedule: Value  # [E, columns]
    mean: Value  # [128]
    place: Value
    state: Value
    previous: Value

    def row(self) -> dict[str, Value]:
        numbers = self.schedule.take(self.place.reshape(-1, 1).to(INT32))  # [B, 1, columns]
        return dict(zip(COLUMNS, numbers.split([1] * len(COLUMNS)), strict=True))

    def kept_on(self, edit: _Edit) -> "_Walk":
        """Where a velocity of `source - noise` would have taken the kept values, under any sampler."""
        return replace(self, state=_choose(edit.kept, edit.at(self.time()), self.state))

    def time(self) -> Value:
        """Of the state: that of its next row, or 1 at the end."""
        row = self.row()
        return _choose(_less(0, row["fewest_left"]), row["time"], self.state.graph.constant(1, FLOAT))

    def velocity(self, row: dict[str, Value], residual: Value | None) -> Value:
        unaided = row["of_mean"] * self.mean + row["of_state"] * self.state
        return unaided if residual is None else unaided + row["of_residual"] * residual

    def moved(self, row: dict[str, Value], velocity: Value, previous: Value, where: Value) -> "_Walk":
        """Applies the row to the images that `where` picks."""
        state = row["keep"] * self.state + row["advance"] * velocity + row["recall"] * previous
        state, velocity = _choose(where, state, self.state), _choose(where, velocity, self.previous)
        return _Walk(self.schedule, self.mean, self.place + where.float(), state, velocity)


def start_graph(boundary_mean: Tensor, width: int, dialect: Dialect) -> Graph:
    graph = Graph("start", dialect)
    edit = _Edit.declare(graph, _state_shape(boundary_mean))
    first_step = graph.input("first_step", ["images"]).unsqueeze(1, 2)
    schedule = graph.input("schedule", ["evaluations", len(COLUMNS)])
    timeline = graph.input("timeline", ["evaluations", width])

    earlier = _less(schedule.take(COLUMNS.index("steps_done"), axis=1), first_step)  # [B, 1, E]
    place = earlier.float().op("ReduceSum", [2])
    walk = _Walk(schedule, _mean(graph, boundary_mean), place, edit.noise, edit.noise * 0)
    row, at_time_zero = walk.row(), _less(first_step, 1)
    walk = replace(walk, state=edit.at(row["time"]))
    walk = walk.moved(row, walk.velocity(row, None), walk.previous, at_time_zero).kept_on(edit)
    _outputs("", walk, timeline, width, has_previous=at_time_zero.float(), evaluations=first_step * 0)
    return graph


def update_graph(boundary_mean: Tensor, width: int, dialect: Dialect) -> Graph:
    graph, shape = Graph("update", dialect), _state_shape(boundary_mean)
    rows = graph.input("residual", ["rows", *shape[1:]])
    positive, negative = (graph.input(name, ["images"], INT32, indexes="rows") for name in ("positive", "negative"))
    guidance, tolerance, has_previous, place = (
        graph.input(name, ["images"]).unsqueeze(1, 2) for name in ("guidance", "tolerance", "has_previous", "place")
    )
    state, previous = graph.input("state", shape), graph.input("previous", shape)
    edit = _Edit.declare(graph, shape)
    _, evaluations, _ = graph.input("progress", ["images", 3]).unsqueeze(1).split([1] * 3)
    schedule = graph.input("schedule", ["evaluations", len(COLUMNS)])
    timeline = graph.input("timeline", ["evaluations", width])

    unconditional = rows.take(negative)
    residual = unconditional + guidance * (rows.take(positive) - unconditional)  # [B, N, 128]
    walk = _Walk(schedule, _mean(graph, boundary_mean), place, state, previous)
    row = walk.row()
    velocity, unfinished = walk.velocity(row, residual), _less(0, row["fewest_left"])
    # An image that starts midway has nothing to recall, and its own velocity makes any first row an Euler step.
    walk = walk.moved(row, velocity, _choose(_less(0, has_previous), previous, velocity), unfinished)

    # Error control: where the state has hardly moved, the network would give the same velocity again.
    row = walk.row()
    always = _less(0.999999, tolerance).float() * 1e9  # at 1, even a move that is longer than the state
    allowed = row["slack"] * (tolerance + always) * edit.free_length(walk.state)
    walk = walk.moved(row, velocity, velocity, _less(edit.free_length(walk.state - state), allowed)).kept_on(edit)
    _outputs("next_", walk, timeline, width, has_previous * 0 + 1, evaluations + unfinished.float())

    straight_on = walk.state + (walk.time() * -1 + 1) * walk.previous
    graph.output("estimate", shape, _choose(edit.kept, edit.source, straight_on))
    return graph


def _outputs(prefix: str, walk: _Walk, timeline: Value, width: int, has_previous: Value, evaluations: Value) -> None:
    graph, row, place = timeline.graph, walk.row(), walk.place.reshape(-1)
    shape = graph.contract.inputs["noise"].axes
    progress = graph.concat([row["steps_done"], evaluations, row["fewest_left"]], -1).reshape(-1, 3)
    graph.output(f"{prefix}state", shape, walk.state)
    graph.output(f"{prefix}previous", shape, walk.previous)
    graph.output(f"{prefix}has_previous", ["images"], has_previous.reshape(-1))
    graph.output(f"{prefix}time", ["images", width], timeline.take(place.to(INT32)))
    graph.output(f"{prefix}place", ["images"], place)
    graph.output(f"{prefix}progress", ["images", 3], progress)


def _mean(graph: Graph, boundary_mean: Tensor) -> Value:
    return graph.tensor("boundary_mean.by_patch", boundary_mean.repeat_interleave(4))


def _state_shape(boundary_mean: Tensor) -> Shape:
    return ["images", "patches", 4 * len(boundary_mean)]


def _less(first: Value | float, second: Value | float) -> Value:
    graph = next(side.graph for side in (first, second) if isinstance(side, Value))
    sides = [side if isinstance(side, Value) else graph.constant(side, FLOAT) for side in (first, second)]
    return graph.op("Less", *sides, dtype=BOOL)


def _choose(where: Value, chosen: Value, other: Value) -> Value:
    return where.op("Where", chosen, other, dtype=FLOAT)
