"""Audit other libraries' answers: a smaller certified radius gives a tighter error bound."""

import numpy as np
from scipy.stats import trim_mean

import sdpmean as sm

rng = np.random.default_rng(0)
points = rng.normal(size=(41, 100))  # The true mean is 0.
points[:12] += 4

answers = {
    "numpy.mean": points.mean(axis=0),
    "numpy.median": np.median(points, axis=0),
    "scipy.stats.trim_mean": trim_mean(points, 0.3),
    "sdpmean.sdp_mean": sm.sdp_mean(points, blocks=len(points)).location,
}
print(f"{'':<24}{'certified radius':>17}{'verified':>10}{'true error':>12}")
for name, answer in answers.items():
    certificate = sm.certify(points, answer)
    verified = bool(certificate.verify(points))
    print(f"{name:<24}{certificate.radius:>17.2f}{verified!s:>10}{np.linalg.norm(answer):>12.2f}")
