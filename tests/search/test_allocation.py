"""The solver against trying every allocation."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench.search.allocation import Option, front, least_kl, least_size, totals


@st.composite
def problems(draw):
    unit = draw(st.sampled_from([1, 1000, 10**9]))
    option = st.tuples(st.integers(1, 40), st.one_of(st.just(0.0), st.floats(-9, 1).map(lambda power: 10**power)))
    tensors = draw(st.lists(st.lists(option, min_size=1, max_size=4), min_size=1, max_size=5))
    options = {
        str(index): [Option(size * unit + number, kl, str(number)) for number, (size, kl) in enumerate(own)]
        for index, own in enumerate(tensors)
    }
    every = [totals(dict(zip(options, one, strict=True))) for one in itertools.product(*options.values())]
    return options, every, draw(st.sampled_from(every)), draw(st.booleans())


@settings(max_examples=150, deadline=None, derandomize=True)
@given(problems())
def test_a_size_is_never_exceeded_and_nothing_within_it_is_better(problem):
    options, every, (limit, _), one_byte_short = problem
    limit = max(limit - one_byte_short, min(every)[0])
    size, kl = totals(least_kl(options, limit))
    assert size <= limit
    # The solver's tolerance cannot tell a byte in a billion, so it may pass over what fits that narrowly.
    assert kl <= min(kl for size, kl in every if size <= max(limit * (1 - 1e-5), min(every)[0])) * 1.001


@settings(max_examples=150, deadline=None, derandomize=True)
@given(problems())
def test_a_kl_is_never_exceeded_and_nothing_within_it_is_smaller(problem):
    options, every, (_, limit), _ = problem
    size, kl = totals(least_size(options, limit * 1.002))
    assert kl <= limit * 1.002
    assert size <= min(size for size, kl in every if kl <= limit) * 1.001


@settings(max_examples=100, deadline=None, derandomize=True)
@given(problems())
def test_a_size_is_filled_if_any_allocation_fills_it(problem):
    options, every, (limit, _), _ = problem
    least, most = int(0.99 * limit), int(1.001 * limit) + 1
    size, kl = totals(least_kl(options, most, least))
    assert least <= size <= most
    assert kl <= min(kl for size, kl in every if least * 1.001 <= size <= limit) * 1.001 + 1e-8


@settings(max_examples=100, deadline=None, derandomize=True)
@given(problems())
def test_each_point_of_the_front_exists_and_it_spans_the_whole_range(problem):
    options, every, _, _ = problem
    points = front(options)
    for size, kl in points:
        assert any(size == other[0] and kl == pytest.approx(other[1]) for other in every)
    assert all(a[0] < b[0] and a[1] > b[1] for a, b in itertools.pairwise(points))
    assert points[0][0] == min(every)[0]
    assert points[-1][1] == pytest.approx(min(kl for _, kl in every))


def test_a_large_model_is_solved_quietly_and_its_front_is_near_the_optimum(capfd):
    generator, options = random.Random(0), {}
    for name in map(str, range(300)):
        weights, harm = generator.choice([1, 3, 8]) << 20, generator.lognormvariate(0, 2)
        options[name] = [Option(weights * bits // 8, harm * 4.0**-bits, str(bits)) for bits in range(2, 9)]
    points = front(options)
    size, kl = points[len(points) // 2]
    assert 0.95 * kl <= totals(least_kl(options, size))[1] <= kl * 1.001
    assert capfd.readouterr() == ("", "")
