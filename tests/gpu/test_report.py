import json
import sys

import pytest

from scripts import gpu_report


def test_a_failed_step_is_recorded_word_for_word_and_the_next_runs(tmp_path):
    report = gpu_report.Report(tmp_path / "report.json", limit=60)
    assert not report.step("broken", sys.executable, "-c", "raise SystemExit('no such card')")
    assert not report.step("absent", tmp_path / "absent")
    assert report.step("fine", sys.executable, "-c", "print([1, 2])")
    steps = json.loads((tmp_path / "report.json").read_text())
    assert [step["status"] for step in steps.values()] == [1, "not started", 0]
    assert (steps["broken"]["messages"], steps["fine"]["output"]) == (["no such card"], [1, 2])


def test_idle_time_is_what_no_kernel_covers():
    found = gpu_report.summarise([("b", 180, 200), ("a", 100, 150), ("b", 110, 120), ("a", 140, 160)], evaluations=2)
    assert found["idle_share"] == pytest.approx(0.2)
    assert found["kernels"] == [
        {"name": "a", "launches": 1, "microseconds": 35},
        {"name": "b", "launches": 1, "microseconds": 15},
    ]


def test_the_memory_probe_counts_what_a_pipeline_holds(fake_cuda):
    found = gpu_report.memory(fake_cuda.folder, "cuda")
    assert found["bytes_before_loading"] == 0 < found["bytes_added_at_batch_1"]
