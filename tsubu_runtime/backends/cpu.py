"""ONNX Runtime on the processor, in plain FP32."""

import platform
from typing import Any

from tsubu_runtime import libraries
from tsubu_runtime.backends import Arrays, Backend, Support
from tsubu_runtime.backends.sessions import open_session, run_session, session_options
from tsubu_runtime.bundle import Bundle
from tsubu_runtime.manifest import STAGES, Stage, Target


class Cpu(Backend):
    name = "cpu"

    @classmethod
    def detect(cls) -> Support:
        return Support(f"ONNX Runtime {libraries.onnxruntime().__version__}", f"{platform.machine()} CPU", ("fp32",))

    def __init__(self, bundle: Bundle, target: Target) -> None:
        super().__init__(bundle, target)
        self._sessions: dict[Stage, Any] = {}
        for stage in STAGES:
            options = session_options()
            # A plan for each input shape, and an arena that only grows, would make memory depend on history.
            options.enable_mem_pattern = False
            options.enable_cpu_mem_arena = stage == "step"
            self._sessions[stage] = open_session(bundle.stage(target, stage), options, ["CPUExecutionProvider"])

    def run(self, stage: Stage, inputs: Arrays) -> Arrays:
        return run_session(self._sessions[stage], inputs)

    def close(self) -> None:
        self._sessions.clear()


BACKEND = Cpu
