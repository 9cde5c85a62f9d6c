"""Uniform and stratified samples of rows."""

import numpy as np
import pytest

from sdpmean._utils.hashing import assign_hashed_labels, sample_indices
from sdpmean._utils.robust import sample_stratified


@pytest.mark.parametrize(("total", "size"), [(41, 10), (5000, 1000), (10**9, 300)])
def test_sample_indices_equal_first_distinct_draws(total, size):
    draws = assign_hashed_labels(np.arange(4 * size), total, 7).tolist()
    assert sample_indices(total, size, 7).tolist() == sorted([*dict.fromkeys(draws)][:size])


def test_sample_stratified_heavy_tail_recovers_total(rng):
    values = rng.pareto(1.1, 100_000)
    rows, multiplicities = sample_stratified(values, sample_indices(len(values), 4000, 0))
    assert len(rows) <= 6000
    assert multiplicities.sum() == pytest.approx(len(values))
    assert values[rows] @ multiplicities == pytest.approx(values.sum(), rel=0.03)
