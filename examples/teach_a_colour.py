"""Trains a LoRA with PEFT that teaches the demo model to draw purple shapes.

python examples/teach_a_colour.py purple
tsubu-export build --model demo --lora purple
tsubu-run "a purple circle on a white background" --engines engines/demo+purple
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch import Tensor, nn

from tsubu_export.proof.pictures import COLOURS, DEMO_SPREAD, SHAPES, place
from tsubu_export.training import TorchModel, load_model

NEW = "purple"
PALETTE = COLOURS | {NEW: (150, 50, 190)}
# The colours that it knows stay in the data, or it would forget them.
SCENES = [(shape, colour, back) for shape in SHAPES for colour in PALETTE for back in COLOURS if colour != back]
PICTURES_PER_SCENE = 4
NEW_SHARE, EMPTY_SHARE = 0.4, 0.1


class Pictures:
    """Of every scene, at one size."""

    def __init__(self, model: TorchModel, size: tuple[int, int], rng: np.random.Generator) -> None:
        images = [_picture(*scene, size, rng) for scene in SCENES for _ in range(PICTURES_PER_SCENE)]
        self.latents = model.encode_images(images)
        is_new = torch.tensor([colour == NEW for _, colour, _ in SCENES]).repeat_interleave(PICTURES_PER_SCENE)
        self._chances = torch.where(is_new, NEW_SHARE / is_new.sum(), (1 - NEW_SHARE) / (~is_new).sum())

    def choose(self, count: int) -> Tensor:
        return torch.multinomial(self._chances, count, replacement=True)


def _picture(shape: str, colour: str, back: str, size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    mask = Image.fromarray((255 * place(shape, *size, rng, DEMO_SPREAD)).astype(np.uint8))
    return Image.composite(Image.new("RGB", size, PALETTE[colour]), Image.new("RGB", size, PALETTE[back]), mask)


def train_lora(model: TorchModel, data: list[Pictures], steps: int, out: Path) -> None:
    adapted = get_peft_model(model.dit, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    hidden, valid = model.encode_text([*(f"a {c} {s} on a {b} background" for s, c, b in SCENES), ""])

    def loss_at(step: int) -> Tensor:
        pictures, count = data[step % len(data)], 32
        chosen = pictures.choose(count)
        dropped = torch.rand(count) < EMPTY_SHARE  # guidance needs the empty prompt
        captions = (chosen // PICTURES_PER_SCENE).masked_fill(dropped, len(SCENES))
        time = (torch.randn(count) - 1.2).sigmoid()  # colours are decided while the noise is still strong
        return model.loss(pictures.latents[chosen], hidden[captions], valid[captions], time)

    optimise(adapted, loss_at, steps, rate=4e-3)
    adapted.save_pretrained(str(out))


def optimise(module: nn.Module, loss_at: Callable[[int], Tensor], steps: int, rate: float) -> None:
    parameters = [each for each in module.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(parameters, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        optimiser.zero_grad()
        loss = loss_at(step)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        schedule.step()
        if (step + 1) % 100 == 0:
            print(f"step {step + 1} of {steps}: loss {loss.item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder for the adapter")
    parser.add_argument("--steps", type=int, default=500)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists; name a new folder")
    torch.manual_seed(0)
    model, rng = load_model("demo"), np.random.default_rng(0)
    data = [Pictures(model, size, rng) for size in model.buckets]
    train_lora(model, data, arguments.steps, arguments.out)


if __name__ == "__main__":
    main()
