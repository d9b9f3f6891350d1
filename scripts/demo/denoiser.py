"""Training of the demo's DiT with the card's Boundary Rectified Flow objective."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from scripts.demo.captions import EMPTY, TEXT_WIDTH
from scripts.demo.optimise import optimise
from scripts.release_files import Size
from tsubu_export.model.dit import DiT, DiTSpec
from tsubu_export.reference.sampler import velocity
from tsubu_runtime.request.framing import Framing

SPEC = DiTSpec(width=192, heads=6, depth=1, middle_depth=2, ffn=288, adapter_ffn=96, text_width=TEXT_WIDTH)
CAPTIONS_PER_BATCH = 24
PICTURES_PER_CAPTION = 4
CAPTION_DROPOUT = 0.15
SIZE_NOISE = 0.15  # share of pictures with a random original size and crop, so that those options do no harm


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


def train_dit(
    latents: Mapping[Size, Tensor], mean: Tensor, hidden: Tensor, valid: Tensor, steps: int, seed: int
) -> dict[str, Tensor]:
    """The EMA weights. Each bucket's normalised `latents` are [scene, picture, 32, h, w]."""
    torch.manual_seed(seed)
    dit = new_dit()
    average = AveragedModel(dit, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    square, *others = latents
    sizes = [square, square, *others]

    def loss_at(step: int) -> Tensor:
        size = sizes[step % len(sizes)]
        scenes = torch.randperm(EMPTY)[:CAPTIONS_PER_BATCH].repeat(PICTURES_PER_CAPTION)
        count = len(scenes)
        data = latents[size][scenes, torch.randint(latents[size].shape[1], (count,))].float()
        captions = scenes.masked_fill(torch.rand(count) < CAPTION_DROPOUT, EMPTY)
        # The layout is decided while the noise is still strong, so early times are drawn more often.
        time = (torch.randn(count, 1, 1, 1) - 0.8).sigmoid()
        noise = torch.randn_like(data)
        state = noise.lerp(data, time)
        distinct, rows = captions.unique(return_inverse=True)
        # The fused attention kernel is slow on so few tokens.
        with torch.autocast("cpu", dtype=torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            text, global_text = dit.text_conditioner(hidden[distinct], valid[distinct])
            micro = dit.micro_conditioner(training_scalars(size, count))
            condition = dit.time_conditioner(time.flatten()) + global_text[rows] + micro
            residual = dit.denoise(state, condition, text[rows], valid[captions])
        return F.mse_loss(velocity(state, time, residual.float(), mean[:, None, None]), data - noise)

    for _ in optimise(dit, loss_at, steps, rate=4e-3):
        average.update_parameters(dit)
    return average.module.state_dict()
