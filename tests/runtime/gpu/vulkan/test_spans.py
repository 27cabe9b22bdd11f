"""Barriers part every two launches that clash, and descriptors hold their bindings."""

from itertools import accumulate, combinations

from hypothesis import given
from hypothesis import strategies as st

from mlfc.runtime.gpu.plans import part_at
from mlfc.runtime.gpu.vulkan.spans import ByteSpan, barriers, descriptors_of

SPANS = st.builds(
    lambda start, size, writes: ByteSpan(
        16 * start, 16 * min(start + size, start // 32 * 32 + 32), writes
    ),
    st.integers(0, 63),
    st.integers(1, 8),
    st.booleans(),
)


def clash(first, second):
    def places(spans, only_written):
        return {n for x in spans if x.writes or not only_written for n in range(x.start, x.stop)}

    return places(first, True) & places(second, False) or places(first, False) & places(
        second, True
    )


@given(st.lists(st.lists(SPANS, max_size=3), max_size=8))
def test_launches_run_side_by_side_unless_they_clash(launches):
    waits = list(barriers(launches))
    rounds = list(accumulate(waits))
    for (m, first), (n, second) in combinations(enumerate(launches), 2):
        assert rounds[m] != rounds[n] or not clash(first, second)
    for n in (n for n, wait in enumerate(waits) if wait):
        assert any(clash(launches[m], launches[n]) for m in range(n) if rounds[m] == rounds[n] - 1)


@given(st.lists(SPANS, max_size=9), st.sampled_from([16, 64]), st.booleans())
def test_each_binding_lies_in_its_descriptor(spans, alignment, share):
    cuts = [0, 512, 1024]
    ranges, constants = descriptors_of(spans, cuts, alignment, 256, share=share)
    for span, offset, number in zip(spans, constants[::2], constants[1::2], strict=True):
        assert ranges[number].start + offset == span.start and span.stop <= ranges[number].stop
    for start, stop, _ in ranges:
        assert start % alignment == 0 and stop - start <= 256
        assert part_at(cuts, start) == part_at(cuts, stop - 1)
    assert share or constants[1::2] == tuple(range(len(spans)))
