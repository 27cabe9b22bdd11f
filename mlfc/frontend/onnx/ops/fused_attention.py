"""The attention operators that onnxruntime's optimiser for transformers leaves in a model."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from mlfc.frontend.common.arguments import fitting, one_of
from mlfc.frontend.onnx.ops.contributed import biased, contributed
from mlfc.frontend.onnx.ops.linear import matmul
from mlfc.frontend.onnx.ops.operands import of_shape
from mlfc.frontend.onnx.ops.sequence import item, stack
from mlfc.relay_ir.tensors.nn.softmax import softmax
from mlfc.relay_ir.tensors.operations import cast, concatenate, move_axis, reshape, take
from mlfc.relay_ir.tensors.tensor import Tensor, compute, expect
from mlfc.tir import expr
from mlfc.tir.dtype import INT64
from mlfc.tir.expr import op


def _in_heads(x: Tensor, heads: int) -> Tensor:
    """With the axes batch, head, time and feature."""
    expect(x.rank == 3 and heads > 0 == x.shape[2] % heads, f"{x.shape} has no {heads} heads")
    return move_axis(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _thirds(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """The parts for the query, the key and the value."""
    expect(len(sizes) == 3 and x.shape[-1:] == (sum(sizes),), f"{x.shape} is not {sizes}")
    return [take(x, x.rank - 1, range(*span)) for span in pairwise(accumulate(sizes, initial=0))]


def _visible(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """A mask is the length of each sequence, or has a flag for each key, or for each pair."""
    if mask.rank == 1:
        lengths = cast(of_shape(mask, (batch,), "its mask"), INT64)
        return compute((batch, 1, 1, keys), lambda i: expr.cast(i[3], INT64) < lengths[i[0]])
    shape = (batch, keys) if mask.rank == 2 else (batch, queries, keys)
    flags = of_shape(mask, shape, "its mask") > 0
    return reshape(flags, (flags.shape[0], 1, *(1,) * (3 - mask.rank), *flags.shape[1:]))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None,
    scale: float, causal: int, penalty: float,
) -> Tensor:  # fmt: skip
    expect(q.dtype.is_float and q.shape[3] > 0, "its query must have floats")
    raw = biased(matmul(q, move_axis(k, 2, 3)) * (scale or int(q.shape[3]) ** -0.5), bias)
    batch, _, queries, keys = raw.shape
    if mask is not None:
        raw += fitting(cast(~_visible(mask, batch, queries, keys), raw.dtype) * penalty, raw)
    scores, lowest = raw, raw.dtype.finite_limits[0]
    if causal:
        past = keys - queries
        scores = compute(raw.shape, lambda i: op("select", i[3] <= i[2] + past, raw[i], lowest))
    y = move_axis(matmul(softmax(scores, [scores.rank - 1]), v), 1, 2)
    return reshape(y, (*y.shape[:2], y.shape[2] * y.shape[3]))


@contributed("Attention")
def attention(
    x: Tensor, weights: Tensor, bias: Tensor | None = None,
    mask: Tensor | None = None, past: Tensor | None = None, score_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    one_of(do_rotary, "do_rotary", 0)
    one_of(past_present_share_buffer, "past_present_share_buffer", 0)
    expect(weights.rank == 2, f"{weights.shape} is not a matrix")
    sizes = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    q, k, v = (_in_heads(y, num_heads) for y in _thirds(biased(matmul(x, weights), bias), sizes))
    if past is not None:
        expect(past.rank == 5 and past.shape[0] == 2, f"{past.shape} is not keys and values")
        k, v = (concatenate([item(past, 0, n), y], 2) for n, y in enumerate((k, v)))
    y = _attend(q, k, v, mask, score_bias, scale, unidirectional, mask_filter_value)
    return y, stack([k, v], 0) if k.shape == v.shape else None


@contributed("MultiHeadAttention")
def multi_head_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None,
    mask: Tensor | None = None, score_bias: Tensor | None = None,
    past_k: Tensor | None = None, past_v: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Keys and values that are already in heads have had their bias."""
    expect(q.rank == 3 and k.rank == v.rank in (3, 4), "packed inputs are not supported")
    expect((past_k is None) == (past_v is None), "its past needs both keys and values")
    sizes = [q.shape[2], q.shape[2], v.shape[-1] * (num_heads if v.rank == 4 else 1)]
    biases: Sequence[Tensor | None] = _thirds(bias, sizes) if bias else [None] * 3
    q, k, v = (
        x if x.rank == 4 else _in_heads(biased(x, own), num_heads)
        for x, own in zip((q, k, v), biases, strict=True)
    )
    if unidirectional:
        k = of_shape(k, q.shape, "the key of causal attention")
    if past_k and past_v:
        expect(past_k.rank == past_v.rank == 4, "its past is not in heads")
        k, v = concatenate([past_k, k], 2), concatenate([past_v, v], 2)
    return _attend(q, k, v, mask, score_bias, scale, unidirectional, mask_filter_value), k, v
