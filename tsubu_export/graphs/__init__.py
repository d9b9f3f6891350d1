"""The stages as standard ONNX graphs."""

from tsubu_export.graphs.builder import Graph
from tsubu_export.graphs.decoder import decoder_graph
from tsubu_export.graphs.denoiser import EmptyPrompt, conditioner_graph, step_graph
from tsubu_export.graphs.dialect import Dialect
from tsubu_export.graphs.encoder import encoder_graph
from tsubu_export.graphs.sampler import start_graph, update_graph
from tsubu_export.graphs.standalone import dit_graph
from tsubu_export.graphs.vae_encoder import vae_encoder_graph
from tsubu_export.reference.models import Models

STAGES = ("encoder", "conditioner", "start", "step", "update", "decoder", "vae_encoder")
SAMPLER_STAGES = {"start": start_graph, "update": update_graph}
"""They are FP32 in every target."""
_VAE_STAGES = {"decoder": decoder_graph, "vae_encoder": vae_encoder_graph}


def make_graph(name: str, models: Models, dialect: Dialect) -> Graph:
    """One of `STAGES`, or "dit" for the card's five-input network, which has only the standard spelling."""
    if name in SAMPLER_STAGES:
        return SAMPLER_STAGES[name](models.boundary_mean, models.release.spec.width, dialect)
    if name == "encoder":
        return encoder_graph(models.encoder, dialect)
    if name in _VAE_STAGES:
        return _VAE_STAGES[name](models.vae, models.latents_mean, models.latents_std, dialect)
    if name == "dit":
        return dit_graph(models.dit, dialect.precision)
    make = {"conditioner": conditioner_graph, "step": step_graph}[name]
    return make(models.dit, EmptyPrompt.of(models.dit, models.empty_hidden), dialect)
