"""The one sampling loop. It follows the manifest, and knows no sampler and no back end."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from tsubu_runtime.backends.workspace import Workspace
from tsubu_runtime.bundle.contract import Loop

STEPS_DONE, EVALUATIONS, FEWEST_LEFT = range(3)
"""The columns of the loop's progress, which has a row for each image."""


def follow(loop: Loop, workspace: Workspace, length: int, steps: int) -> Iterator[np.ndarray]:
    """Runs a schedule of that length and that many steps, and yields the progress after each evaluation.

    The graphs decide what each image does next. The host queues only evaluations that are sure to be needed, so a GPU
    neither waits for it nor works in vain.
    """

    def enqueue() -> None:
        for stage in loop.body:
            workspace.run(stage)
        for name, output in loop.carried.items():
            workspace.copy(name, output)

    def progress_after(report: np.ndarray | None, finished: int) -> np.ndarray:
        return np.array([[finished * steps // length, finished, length - finished]]) if report is None else report

    evaluate, finished = workspace.record(enqueue), 0
    progress = progress_after(workspace.watch(loop.progress)(), finished)
    queued: deque[Callable[[], np.ndarray | None]] = deque()
    while (left := min(progress[:, FEWEST_LEFT].max(), length - finished)) > 0:
        while len(queued) < min(left, workspace.depth):
            for name, table in loop.scanned.items():
                workspace.copy_row(name, table, finished + len(queued))
            evaluate()
            queued.append(workspace.watch(loop.progress))
        finished += 1
        progress = progress_after(queued.popleft()(), finished)
        yield progress
