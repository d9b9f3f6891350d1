"""The check of an eight-bit loop passes right runs, and catches faults that a final state's distance can hide."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from tsubu_export.bundling import provenance
from tsubu_export.bundling.build import BuildOptions, build
from tsubu_export.quantisation.simulation import Simulation, load_plan
from tsubu_export.release import ReleaseOptions
from tsubu_export.verify.cases import Cases
from tsubu_export.verify.pictures import Trial
from tsubu_export.verify.replay import replay
from tsubu_runtime import Pipeline
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.sampling.selection import choose_backend


def third_scaled(rows):
    return rows * np.where(np.arange(len(rows)) == 3, np.float32(1.2), 1)[:, None]


FAULTS = {  # the stages, the input or output of theirs that changes, how, and the finding that must fail
    "a source at the wrong scale": (["vae_encoder"], "patches", lambda x: 1.1 * x, "source"),
    "a mirrored picture": (["vae_encoder"], "pixels", lambda x: x[:, :, ::-1], "source"),
    "a mask that is one patch off": (["start", "update"], "kept", lambda x: np.roll(x, 1, 1), "states"),
    "a mask that keeps nothing": (["start", "update"], "kept", np.zeros_like, "states"),
    "a start that is one step early": (["start"], "first_step", lambda x: (x - 1).clip(0), "states"),
    "other noise in the kept cells": (["update"], "noise", lambda x: np.roll(x, 1, 1), "states"),
    "guidance that is 2% off": (["update"], "guidance", lambda x: 1.02 * x, "states"),
    "one wrong row of the schedule": (["update"], "schedule", third_scaled, "states"),
    "one evaluation at the wrong time": (["conditioner"], "timeline", third_scaled, "times"),
    "exchanged prompts": (["conditioner"], "hidden", lambda x: x[::-1], "residuals"),
    "a step without its text": (["step"], "has_text", np.zeros_like, "residuals"),
    "a step without its positions": (["step"], "sin", np.zeros_like, "residuals"),
    "a step at the wrong scale": (["step"], "residual", lambda x: 1.2 * x, "residuals"),
}


@pytest.fixture(scope="module")
def demo_in_eight_bits(demo_bundle, tmp_path_factory):
    out = shutil.copytree(demo_bundle, tmp_path_factory.mktemp("demo-int8") / "bundle")
    build(BuildOptions(ReleaseOptions("demo"), out, "openvino", "int8"))
    return out


def on_the_toy_and_the_demo(demos_mark):
    bundles = ["int8_bundle", pytest.param("demo_in_eight_bits", marks=demos_mark)]
    return pytest.mark.parametrize("setting", bundles, indirect=True, scope="module")


@pytest.fixture(scope="module")
def setting(request):
    """The simulation, the back end, a pipeline on it, and the three edits of `verify`."""
    bundle = Bundle(request.getfixturevalue(request.param))
    backend = choose_backend(bundle, "openvino")
    simulation = Simulation(provenance.reopen(bundle), load_plan(bundle.file(backend.target.eight_bits.calibration)))
    edits = Cases(simulation, [(128, 128)], 1).edits((128, 128), steps=4)
    jobs = [replace(job, sampler=name) for job, name in zip(edits, bundle.manifest.samplers, strict=True)]
    with Pipeline(bundle, backend) as pipe:
        yield simulation, backend, pipe, jobs


@pytest.fixture(scope="module")
def trials(setting):
    """Each edit's check by its final state, and whether that passes without a fault. By chance, it may not."""
    simulation, _, pipe, jobs = setting
    each = [Trial.of(simulation, [job], "latent") for job in jobs]
    return [(trial, trial.run(pipe)[0].passed) for trial in each]


def plant(monkeypatch, backend, stages, name, change):
    real = backend._run

    def changed(stage, arrays):
        if stage in stages and name in arrays:
            return arrays | {name: np.ascontiguousarray(change(arrays[name]), np.float32)}
        return arrays

    monkeypatch.setattr(backend, "_run", lambda stage, inputs: changed(stage, real(stage, changed(stage, inputs))))


@pytest.mark.parametrize("seed", [1, 2])
@on_the_toy_and_the_demo(pytest.mark.thorough)
def test_right_edits_pass(setting, seed):
    simulation, backend, _, jobs = setting
    findings = [finding for job in jobs for finding in replay(simulation, backend, replace(job, seed=seed))]
    assert len(findings) == 12 and all(findings), [str(finding) for finding in findings if not finding]


@pytest.mark.parametrize("fault", FAULTS)
@on_the_toy_and_the_demo(pytest.mark.exhaustive)
def test_a_fault_fails_its_finding_and_every_edit_whose_final_state_shows_it(setting, trials, monkeypatch, fault):
    simulation, backend, pipe, jobs = setting
    *change, output = FAULTS[fault]
    plant(monkeypatch, backend, *change)
    failed = [{finding.output for finding in replay(simulation, backend, job) if not finding} for job in jobs]
    shown = [passed and not trial.run(pipe)[0] for trial, passed in trials]
    assert any(output in outputs for outputs in failed)
    assert all(outputs for outputs, by_final_state in zip(failed, shown, strict=True) if by_final_state)
