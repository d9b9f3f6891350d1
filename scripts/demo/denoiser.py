"""Training of the demo's DiT with the card's Boundary Rectified Flow objective."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from scripts.demo.optimise import optimise
from scripts.demo.pictures import SCENES
from scripts.demo.reader import TEXT_WIDTH, Reader
from scripts.release_files import Size
from tsubu_export.model.dit import DiT, DiTSpec
from tsubu_export.reference.sampler import velocity
from tsubu_runtime.request.framing import Framing

SPEC = DiTSpec(width=192, heads=6, depth=2, middle_depth=2, ffn=384, adapter_ffn=96, text_width=TEXT_WIDTH)
CAPTIONS = 60_000
TOKENS = 20  # at most, in a caption
CAPTIONS_PER_BATCH = 32
PICTURES_PER_CAPTION = 4
CAPTION_DROPOUT = 0.12
SIZE_NOISE = 0.15  # share of pictures with a random original size and crop, so that those options do no harm
FIRST_PART = 5 / 8  # of the steps
LAYOUT_SHOWS = 0.35  # from this time on

type Latents = Mapping[Size, Tensor]
"""For each bucket, [scene, picture, 32, h, w]."""


@torch.no_grad()
def new_dit() -> DiT:
    """Every branch starts closed, and the residual as minus the state, which is most of what removes noise."""
    dit = DiT(SPEC).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for layer in (dit.shared_modulation, dit.final_modulation):
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    embedding = nn.init.orthogonal_(torch.empty(SPEC.width, 4 * SPEC.channels))
    dit.patch_embed.weight.copy_(embedding.view(dit.patch_embed.weight.shape))
    dit.final_head.weight.copy_(-embedding.T)
    for block in dit.output_blocks:
        nn.init.eye_(block.get_parameter("skip_proj.weight"))
    return dit


def training_scalars(size: Size, count: int) -> Tensor:
    scalars = torch.from_numpy(Framing(*size, *size).scalars()).repeat(count, 1)
    chosen = torch.rand(count) < SIZE_NOISE
    scalars[chosen, 0:2] = (6 * torch.rand(count, 2) - 3)[chosen]
    scalars[chosen, 4:6] = torch.rand(count, 2)[chosen]
    return scalars


def read_captions(reader: Reader, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """The hidden states and masks of the empty caption, and then of one for each scene in turn, `count` in all."""
    dice = Random(seed)
    captions = ["", *(reader.describe(SCENES[index % len(SCENES)], dice, TOKENS)[1] for index in range(count))]
    hidden, valid = torch.zeros(count + 1, TOKENS, TEXT_WIDTH), torch.zeros(count + 1, TOKENS, dtype=torch.bool)
    for start in range(0, len(captions), 64):
        states, mask = reader(captions[start : start + 64])
        hidden[start : start + 64, : mask.shape[1]], valid[start : start + 64, : mask.shape[1]] = states, mask
    return hidden, valid


@dataclass(frozen=True)
class Lessons:
    varied: Latents
    centred: Latents
    """Nearer one size and place. So small a DiT draws lumpy outlines until it has only these to choose from."""
    mean: Tensor
    reader: Reader


def train_dit(lessons: Lessons, steps: int, seed: int) -> dict[str, Tensor]:
    """The first part of a run of `steps`, on the varied pictures."""
    torch.manual_seed(seed)
    dit = new_dit()
    loss_at = _objective(dit, lessons, steps, seed, polishing=False)
    return _averaged(dit, islice(optimise("DiT", dit, loss_at, steps, rate=4e-3), round(FIRST_PART * steps)))


def polish_dit(weights: Mapping[str, Tensor], lessons: Lessons, steps: int, seed: int) -> dict[str, Tensor]:
    """The rest of that run. It sees varied pictures only once their layout shows, as in an edit."""
    torch.manual_seed(seed)
    dit, rest = new_dit(), steps - round(FIRST_PART * steps)
    dit.load_state_dict(weights)
    loss_at = _objective(dit, lessons, steps, seed, polishing=True)
    return _averaged(dit, optimise("Polishing", dit, loss_at, rest, rate=2e-3))


def _averaged(dit: DiT, training: Iterator[int]) -> dict[str, Tensor]:
    average = AveragedModel(dit, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    for _ in training:
        average.update_parameters(dit)
    return average.module.state_dict()


def _objective(dit: DiT, lessons: Lessons, steps: int, seed: int, polishing: bool) -> Callable[[int], Tensor]:
    hidden, valid = read_captions(lessons.reader, min(CAPTIONS, steps * CAPTIONS_PER_BATCH), seed)
    square, *others = lessons.varied
    sizes = [square, square, *others]
    if steps > 1000:  # compiling takes two minutes, and saves a fifth of each step
        for block in (*dit.input_blocks, *dit.middle_blocks, *dit.output_blocks):
            block.compile(dynamic=False)

    def loss_at(step: int) -> Tensor:
        size = sizes[step % len(sizes)]
        chosen = torch.randint(len(hidden) - 1, (CAPTIONS_PER_BATCH,))
        scenes = (chosen % len(SCENES)).repeat(PICTURES_PER_CAPTION)
        count, data = len(scenes), _pick(lessons.varied[size], scenes)
        distinct = F.pad(chosen + 1, (1, 0))  # the empty caption first
        rows = torch.arange(1, len(distinct)).repeat(PICTURES_PER_CAPTION) * (torch.rand(count) >= CAPTION_DROPOUT)
        # The layout is decided while the noise is still strong, so early times are drawn more often.
        time = (torch.randn(count, 1, 1, 1) - 0.8).sigmoid()
        if polishing:
            stays_varied = (time > LAYOUT_SHOWS) & (torch.rand_like(time) < 0.4)
            data = torch.where(stays_varied, data, _pick(lessons.centred[size], scenes))
        noise = torch.randn_like(data)
        state = noise.lerp(data, time)
        # The fused attention kernel is slow on so few tokens.
        with torch.autocast("cpu", dtype=torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            text, global_text = dit.text_conditioner(hidden[distinct], valid[distinct])
            micro = dit.micro_conditioner(training_scalars(size, count))
            condition = dit.time_conditioner(time.flatten()) + global_text[rows] + micro
            residual = dit.denoise(state, condition, text[rows], valid[distinct][rows])
        return F.mse_loss(velocity(state, time, residual.float(), lessons.mean[:, None, None]), data - noise)

    return loss_at


def _pick(latents: Tensor, scenes: Tensor) -> Tensor:
    return latents[scenes, torch.randint(latents.shape[1], scenes.shape)]
