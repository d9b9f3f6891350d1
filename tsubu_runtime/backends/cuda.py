"""The `cuda` back end."""

from tsubu_runtime.backends import Backend, Support
from tsubu_runtime.backends.device import find_card


class Cuda(Backend):
    name = "cuda"

    @classmethod
    def detect(cls) -> Support:
        card = find_card()
        return Support(cls.name, card.name, ("fp16", "fp32"), card.arch)


BACKEND = Cuda
