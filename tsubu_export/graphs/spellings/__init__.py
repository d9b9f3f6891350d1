"""All that differs between readers. `Standard` spells each operation plainly, and the others override some."""

from tsubu_export.graphs.builder import Graph
from tsubu_export.graphs.dialect import Reader
from tsubu_export.graphs.spellings.cpu import Cpu
from tsubu_export.graphs.spellings.cuda import Cuda
from tsubu_export.graphs.spellings.standard import Standard

_SPELLINGS = {Reader.STANDARD: Standard(), Reader.CUDA: Cuda(), Reader.CPU: Cpu()}


def spelling(graph: Graph) -> Standard:
    return _SPELLINGS[graph.dialect.reader]
