"""The parts of the slab estimators: direction nets, slabs from data, and the 2^i search.

`trimmed_mean`, `directional_mean` and `tournament_mean` run this very code.
"""

from sdpmean.certificates.slabs import Level
from sdpmean.slabs.bounds import Bounds
from sdpmean.slabs.families import (
    directional_bounds,
    directional_variance,
    tournament_bounds,
    trimmed_bounds,
)
from sdpmean.slabs.halving import search
from sdpmean.slabs.nets import net
from sdpmean.slabs.polytope import Polytope
from sdpmean.slabs.rule import SlabRule
from sdpmean.solvers._drivers.slabs import Intersection

__all__ = [
    "Bounds",
    "Intersection",
    "Level",
    "Polytope",
    "SlabRule",
    "directional_bounds",
    "directional_variance",
    "net",
    "search",
    "tournament_bounds",
    "trimmed_bounds",
]
