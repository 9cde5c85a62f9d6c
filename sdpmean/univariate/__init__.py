"""Sub-Gaussian estimators of a one-dimensional mean, vectorised over `axis` as in SciPy."""

from sdpmean.univariate.catoni import catoni
from sdpmean.univariate.estimators import lee_valiant, median_of_means, minsker_ndaoud, trimmed_mean

__all__ = ["catoni", "lee_valiant", "median_of_means", "minsker_ndaoud", "trimmed_mean"]
