"""Counts the n-grams of a sequence of integers."""

from collections.abc import Sequence
from itertools import pairwise

from mlfc.frontend.common.arguments import one_of
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.dim import capacity
from mlfc.relay_ir.tensors.tensor import Tensor, constant, expect, procedure
from mlfc.tir.dtype import FLOAT32, INDEX, INT64
from mlfc.tir.expr import TRUE, Expr, cast, const, op
from mlfc.tir.procedure import Writer
from mlfc.tir.visit import conjunction


@onnx_op("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    one_of(mode, "mode", "TF", "IDF", "TFIDF")
    expect(x.rank in (1, 2), f"a tensor of shape {x.shape} is no sequence or batch of them")
    expect(min(ngram_indexes, default=-1) >= 0, "ngram_indexes is empty or has a negative entry")
    expect(max_skip_count >= 0, "max_skip_count is negative")
    weights = weights if weights and mode != "TF" else [1] * len(ngram_indexes)
    table, worth, spans = _sorted_pool(pool_int64s, ngram_counts, ngram_indexes, weights)
    (*batch, length), width = x.shape, max(ngram_indexes) + 1
    with procedure(((*batch, width), FLOAT32)) as (code, (counts,)):
        code.fill(counts.buffer, counts.shape, lambda _: 0)
        for n, rows in enumerate(spans, 1):
            if not rows or not min_gram_length <= n <= max_gram_length:
                continue
            skips = min(max_skip_count, capacity(length)) if n > 1 else 0
            with (
                code.loops((*batch, skips + 1)) as (*row, skip),
                code.loop(op("max", length - (skip + 1) * (n - 1), 0)) as start,
            ):
                gram = [cast(x[(*row, start + (skip + 1) * k)], INT64) for k in range(n)]
                found = _search(code, table, rows, gram)
                matches = [op("eq", table[found, 1 + k], token) for k, token in enumerate(gram)]
                with code.when(conjunction(matches)):
                    count = counts[(*row, cast(table[found, 0], INDEX))]
                    code.store(count, worth[found] + (0 if mode == "IDF" else count))
    return counts


def _sorted_pool(
    pool: Sequence[int], starts: Sequence[int], outputs: Sequence[int], weights: Sequence[float]
) -> tuple[Tensor, Tensor, list[range]]:
    """A row for each n-gram, of its output and its tokens; its weight; the rows of each length."""
    grams: list[tuple[int, ...]] = []
    spans = []
    for n, (start, stop) in enumerate(pairwise([*starts, len(pool)]), 1):
        expect(0 <= start <= stop and (stop - start) % n == 0, "ngram_counts does not fit the pool")
        spans.append(range(len(grams), len(grams) + (stop - start) // n))
        grams += (tuple(pool[at : at + n]) for at in range(start, stop, n))
    expect(
        len({*grams}) == len(grams) == len(outputs) == len(weights),
        "it needs one distinct n-gram, and one weight if any, for each index",
    )
    order = sorted(range(len(grams)), key=lambda n: (len(grams[n]), grams[n]))
    rows = [[outputs[n], *grams[n], *[0] * (len(starts) - len(grams[n]))] for n in order]
    return constant(rows, INT64), constant([weights[n] for n in order], FLOAT32), spans


def _search(code: Writer, table: Tensor, rows: range, gram: Sequence[Expr]) -> Expr:
    """The last of the rows that is not after `gram`, or else the first."""
    low, count = code.variable(const(rows.start), "low"), code.variable(const(len(rows)), "count")
    with code.loop((len(rows) - 1).bit_length()):
        middle, reached = code.let(low + count // 2, "middle"), TRUE
        for k, token in reversed(list(enumerate(gram, 1))):
            reached = (table[middle, k] < token) | (op("eq", table[middle, k], token) & reached)
        code.store(low, op("select", reached, middle, low))
        code.store(count, count - count // 2)
    return low
