"""The stages as standard ONNX graphs."""

from typing import Literal

from tsubu_export.graphs.builder import Dialect, Graph
from tsubu_export.graphs.decoder import decoder_graph
from tsubu_export.graphs.denoiser import EmptyPrompt, conditioner_graph, step_graph
from tsubu_export.graphs.encoder import encoder_graph
from tsubu_export.graphs.standalone import dit_graph
from tsubu_export.reference.models import Models
from tsubu_runtime.bundle.manifest import Stage


def make_graph(name: Stage | Literal["dit"], models: Models, dialect: Dialect) -> Graph:
    if name == "encoder":
        return encoder_graph(models.encoder, dialect)
    if name == "decoder":
        return decoder_graph(models.vae, models.latents_mean, models.latents_std, dialect)
    if name == "dit":
        return dit_graph(models.dit, dialect)
    empty = EmptyPrompt.of(models.dit, models.empty_hidden)
    if name == "conditioner":
        return conditioner_graph(models.dit, empty, dialect)
    return step_graph(models.dit, empty, models.boundary_mean, dialect)
