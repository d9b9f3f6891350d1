"""For ONNX Runtime on CUDA, which finds few patterns itself: the operators of opset 23, one kernel each.

Heads stay side by side, as [B, tokens, d], so nothing is transposed.
"""

from tsubu_export.graphs.builder import Value
from tsubu_export.graphs.heads import pairs_to_halves
from tsubu_export.graphs.products import Product
from tsubu_export.graphs.spellings.standard import EPSILON, Rope, Standard, Text
from tsubu_export.model.dit import DiTSpec


class Cuda(Standard):
    def rms_norm(self, x: Value, scale: Value | int, epsilon: float = EPSILON) -> Value:
        return x.float().op("RMSNormalization", self._scale(x, scale), axis=-1, epsilon=epsilon)

    def attention(self, q: Value, k: Value, v: Value, size: int, bias: Value | None = None) -> Value:
        if bias is not None:  # the operator won't broadcast it over the queries
            return super().attention(q, k, v, size, bias)
        return q.autocast().op("Attention", k.autocast(), v.autocast())

    def rope(self, cos: Value, sin: Value, vectors: Value, spec: DiTSpec) -> Rope:
        """RotaryEmbedding wants half of each table, once for every row: [R, N, size / 2].

        Adding zeros repeats them with no shape arithmetic, which ONNX Runtime would leave to the CPU.
        """
        half, zeros = spec.head_size // 2, vectors.op("Slice", [0, 0], [1, 1], [1, 2]) * 0  # [R, 1, 1]
        return Rope(*(table.split([half, half])[1].reshape(1, -1, half) + zeros for table in (cos, sin)))

    def self_attention(self, x: Value, qkv: Product, rope: Rope, spec: DiTSpec) -> Value:
        size, count = spec.head_size, spec.heads
        # Q and K share each kernel.
        both = qkv.derive("qk.halves", lambda outputs: pairs_to_halves(outputs[: 2 * spec.width], size)).matmul(x)
        both = self._norm_heads(both, size).op("RotaryEmbedding", *rope, num_heads=2 * count)  # [R, N, 2 * d]
        q, k = both.autocast().split([spec.width] * 2)
        *_, v = qkv.cut("q", "k", "v")
        return q.op("Attention", k, v.matmul(x), q_num_heads=count, kv_num_heads=count)

    def texts(self, keys: Value, values: Value, bias: Value, cos: Value, blocks: int, spec: DiTSpec) -> list[Text]:
        """Keys and values are [T, L, d]. Attention won't broadcast the bias, so zeros widen it to [T, 1, N, L]."""
        side_by_side = (both.autocast().transpose(0, 2, 1, 3).reshape(0, 0, -1) for both in (keys, values))
        each = (both.split([spec.width] * blocks) for both in side_by_side)
        bias = (bias + cos.slice(3, 0, 1) * 0).autocast()
        return [Text(k, v, bias) for k, v in zip(*each, strict=True)]

    def cross_attention(self, queries: Value, text: Text, spec: DiTSpec) -> Value:
        q = self._norm_heads(queries, spec.head_size).autocast()
        return q.op("Attention", *text, q_num_heads=spec.heads, kv_num_heads=spec.heads)

    def _norm_heads(self, x: Value, size: int) -> Value:
        return self.rms_norm(x.reshape(0, 0, -1, size), size).reshape(0, 0, -1)
