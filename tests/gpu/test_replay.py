"""Both GPU back ends, on the fake GPU and on a real one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tsubu_export.verify.cases import FP32_LIMIT
from tsubu_export.verify.run import verify
from tsubu_runtime import Cancelled, Pipeline
from tsubu_runtime.backends import libraries
from tsubu_runtime.backends.device import on_gpu
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.sampling import noise
from tsubu_runtime.sampling.probes import distance

A = {"prompt": "a red fox", "seed": 1, "num_inference_steps": 3, "width": 160, "height": 96}
CHANGES = [
    {"prompt": "a blue cat"},
    {"prompt": "a dog in the snow " * 12},
    {"negative_prompt": "blurry"},
    {"seed": 2},
    {"guidance_scale": 7.0},
    {"guidance_scale": 1.0},
    {"num_inference_steps": 9},
    {"num_images_per_prompt": 3},
    {"width": 96, "height": 160},
    {"width": 128, "height": 128},
]


def draw(pipe, change=None, output_type="np"):
    return pipe(**A | (change or {}), output_type=output_type).images


def used_memory():
    with on_gpu():
        _, free, total = libraries.cuda_driver().cuMemGetInfo()
    return total - free


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of torch")
def test_a_seed_gives_torchs_cuda_noise_in_every_bucket():
    from scripts.random_release import FULL

    card = torch.cuda.get_device_properties(0)
    if card.multi_processor_count * card.max_threads_per_multi_processor < 32**3:
        pytest.skip("this GPU has fewer threads than a latent has values, so torch itself draws other noise on it")
    for width, height in FULL.buckets:
        for seed in (0, 12345, 2**40 + 7):
            shape = (32, height // 16, width // 16)
            wanted = torch.randn(1, *shape, generator=torch.Generator("cuda").manual_seed(seed), device="cuda")
            # The GPU's fast sine is off by up to 2**-21, times a radius of up to 6. A wrong draw is off by about 1.
            np.testing.assert_allclose(noise.randn(seed, shape), wanted[0].cpu().numpy(), rtol=0, atol=2e-5)


def test_the_loop_agrees_with_the_cpu_back_end(fake):
    with fake.open() as pipe, Pipeline(fake.folder, "cpu") as plain:
        for change in CHANGES:
            assert distance(draw(pipe, change, "latent"), draw(plain, change, "latent")) < FP32_LIMIT, change


def test_the_engines_cover_the_largest_and_smallest_calls(fake_tensorrt):
    with fake_tensorrt.open() as pipe:
        limits = pipe.manifest.limits
        texts = [f"{index} " + "a " * 99 for index in range(2 * limits.max_batch)]
        widest = {"prompt": texts[::2], "negative_prompt": texts[1::2]}
        least = {"prompt": "", "guidance_scale": 1.0, "num_inference_steps": 2, "sampler": "euler"}
        for change in (widest, least, {"num_inference_steps": limits.max_steps}):
            assert np.isfinite(draw(pipe, change, "latent")).all()


def test_verify_passes_with_graphs_on(card, models):
    verdict = verify(Bundle(card.folder), models, card.backend)
    assert verdict.passed, [str(finding) for finding in verdict.findings if not finding.passed]


def test_a_replay_keeps_nothing_of_the_call_before(gpu):
    with gpu.open() as pipe:
        first = draw(pipe)
        kept, others = first.copy(), []
        for change in CHANGES:
            others.append(draw(pipe, change))
            assert not np.array_equal(others[-1], first), change
            assert np.array_equal(draw(pipe), kept), change
        assert np.array_equal(first, kept)
    with gpu.open() as pipe:  # another history gives the same pictures
        for change, other in reversed(list(zip(CHANGES, others, strict=True))):
            assert np.array_equal(draw(pipe, change), other), change


def test_threads_get_their_serial_results(gpu):
    with gpu.open() as pipe:
        serial = [draw(pipe, change, "latent") for change in CHANGES]
    with ThreadPoolExecutor(8) as pool:
        pipes = list(pool.map(lambda _: gpu.open(), range(2)))
        found = list(pool.map(lambda i: draw(pipes[i % 2], CHANGES[i // 2], "latent"), range(2 * len(CHANGES))))
        list(pool.map(lambda pipe: pipe.close(), pipes))
    assert all(np.array_equal(result, serial[index // 2]) for index, result in enumerate(found))


def test_a_cancelled_call_leaves_no_trace(gpu):
    with gpu.open() as pipe:
        first, steps = draw(pipe), []
        with pytest.raises(Cancelled):
            draw(pipe, {"seed": 5, "num_inference_steps": 28, "callback": lambda done, total: done < 2})
        assert np.array_equal(draw(pipe, {"callback": lambda *progress: steps.append(progress)}), first)
    assert steps == [(1, 3), (2, 3), (3, 3)]


def test_gpu_memory_stays_flat(gpu):
    def tour(pipe, prompts):
        for index in prompts:
            bucket = pipe.manifest.buckets[index % 3]
            size = {"width": bucket.width, "height": bucket.height, "num_inference_steps": 2}
            draw(pipe, size | {"prompt": "a " * (index % 90) + str(index)})

    count, cycles = (30, 2) if gpu.driver else (500, 10)
    with gpu.open() as pipe:
        tour(pipe, range(89, -1, -7 if gpu.driver else -1))
        warm = used_memory()
        tour(pipe, range(100, 100 + count))
        assert used_memory() <= 1.05 * warm
    closed = used_memory()
    for _ in range(cycles):
        with gpu.open() as pipe:
            tour(pipe, [0])
    assert used_memory() <= 1.05 * closed
