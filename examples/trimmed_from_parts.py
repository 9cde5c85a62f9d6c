"""Rebuild the multivariate trimmed mean of Lugosi and Mendelson from the public parts."""

import numpy as np

import sdpmean as sm

X = np.random.default_rng(0).standard_t(2.1, size=(2000, 5))  # The true mean is 0.

directions = sm.slabs.net(5, 200)  # In place of the whole sphere.
gamma = sm.slabs.trimmed_bounds(X, directions)  # From Q to the slabs of Gamma(Q).
certificate = sm.slabs.search(directions, gamma, start=2.0**12, floor=2.0**-12)

for step in certificate.history[-3:]:
    print(f"Q = 2^{step.level}: {'a point is left' if step.feasible else 'empty'}")
print(certificate.verify())
print(f"error {np.linalg.norm(certificate.center):.3f}")
print(f"error of the sample mean {np.linalg.norm(X.mean(axis=0)):.3f}")
