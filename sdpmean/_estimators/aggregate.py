"""Certified aggregation of model updates from workers that may be faulty."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from sdpmean._data.model_updates import ModelUpdates, Update
from sdpmean._data.update_passes import SKETCH_SIZE
from sdpmean._estimators import aggregate_weights as rule
from sdpmean._typing import Array
from sdpmean._utils.linalg import find_kth_largest, normalize_rows
from sdpmean.certificates.aggregate import AggregateCertificate, compute_spread
from sdpmean.results.aggregate import Aggregate

# A worker's history is a moving average over about this many rounds. A longer one reaches back to
# the saddle at the start of training, where honest losses are concave too.
HISTORY_ROUNDS = 10
# Cosines below this are within the error of a sketch.
MIN_COSINE = 0.03
# A weight is divided by exp(penalty). A typical attacker's cosine of -0.3 adds 1 in 5 rounds.
COSINE_PENALTY_RATE = 0.7
# Honest workers that leave the saddle late earn penalties up to the minimum, which has no effect.
# The maximum leaves 1% of a weight.
MIN_PENALTY, MAX_PENALTY = 1.5, 6.0
# Without new evidence, a penalty halves in 140 rounds.
PENALTY_DECAY = 0.995
# A short mean is either convergence or an attack. One round cannot tell which, so `aggregate`
# assumes an attack: leaving 70% of each weight would let five attackers stall training for good.
# `Aggregator` leaves this share, and measures the response.
SHORT_MEAN_FACTOR = 0.85
# Earlier rounds may be misleading, so they never leave f workers more of the weight than this.
MAX_FAULTY_SHARE = 0.45
# Larger entries of a sketch could overflow in a sum.
MAX_SKETCH_ENTRY = 1e300
# Beyond this many workers, 200 MB of state, the least recently seen are forgotten.
MAX_REMEMBERED_WORKERS = 25_000
STATE_VERSION = 2


def aggregate(updates: Update, *, faulty: int, weights: Iterable[float] | None = None) -> Aggregate:
    """Combine workers' updates, of which some may be arbitrary.

    For training, prefer `Aggregator`, which also uses earlier rounds.

    Parameters
    ----------
    updates : matrix, or sequence of arrays, of lists of layers, of dicts, or of pairs
        One update per worker, from any array API library; up to 2500. They stay on their device,
        and are neither modified nor copied whole. A pair is Flower's ``(layers, count)``.
        Gradients, or differences from the current model, are better protected than whole models.
    faulty : int
        The most updates that may be arbitrary: fewer than half. An update counts as one of them
        if it has NaN or infinity, another structure than the majority, or an invalid count.
    weights : sequence of float, optional
        The workers' example counts. They are capped so that any f of n workers hold at most
        2f / (n + 2f) of the total. With ``faulty=0`` the result is the weighted mean.

    Returns
    -------
    Aggregate
        Its `value` has the structure, types and device of one update, and needs no gradient.
        Floating-point entries are a weighted mean, and the others are the workers' lower median.

    Examples
    --------
    >>> updates = [{"w": np.array([x, 1.0])} for x in (1.0, 2.0, np.nan)]
    >>> aggregate(updates, faulty=1).value
    {'w': array([1.5, 1. ])}
    """
    source = ModelUpdates(updates, _check_faulty(faulty), weights)
    base = rule.compute_base_weights(source)
    prior = rule.share_among_duplicates(source, base)
    return _build_result(source, rule.filter_round(source, base, prior))


class Aggregator:
    """Combine updates round after round, using what earlier rounds showed of each worker.

    An honest worker's update responds to the model's steps as the gradient of a convex loss does.
    Workers who cancel the others respond in reverse, whatever they add as a disguise. The state is
    8 kB per worker, whatever the size of the model. Workers may join, leave and be sampled.

    Parameters
    ----------
    faulty : int
        The most updates in one round that may be arbitrary: fewer than half of each round.

    Examples
    --------
    >>> aggregator = Aggregator(faulty=1)
    >>> aggregator.aggregate_round([[1.0], [2.0], None], worker_ids=["a", "b", "c"]).value
    [1.5]
    """

    def __init__(self, *, faulty: int) -> None:
        self.faulty = _check_faulty(faulty)
        # By worker, least recently seen first: the penalty, and two moving averages of sketches,
        # of its own updates and of the results.
        self._histories: dict[Hashable, tuple[float, Array]] = {}

    def aggregate_round(
        self,
        updates: Update,
        *,
        worker_ids: Iterable[Hashable] | None = None,
        weights: Iterable[float] | None = None,
    ) -> Aggregate:
        """Combine one round's updates. If this raises, the state is unchanged.

        Parameters
        ----------
        updates : matrix or sequence
            One update per worker, in any form that `aggregate` takes.
        worker_ids : sequence of hashable, optional
            One distinct identifier per update. By default, its index identifies a worker.
        weights : sequence of float, optional
            The workers' example counts, which are capped as in `aggregate`.

        Returns
        -------
        Aggregate
            The combined update, with a certificate for this round.
        """
        source = ModelUpdates(updates, self.faulty, weights, sketch=True)
        all_ids = _check_worker_ids(worker_ids, source.worker_count)
        ids = [all_ids[worker] for worker in source.workers]
        base = rule.compute_base_weights(source)
        faulty = rule.count_remaining_faulty(source, base)

        sketches = np.where(np.abs(source.sketches) < MAX_SKETCH_ENTRY, source.sketches, 0)
        histories = [
            self._histories.get(worker_id, (0.0, np.array([sketch, 0 * sketch])))
            for worker_id, sketch in zip(ids, sketches, strict=True)
        ]
        penalties, averages = map(np.array, zip(*histories, strict=True))
        # Descent on a convex loss shrinks its gradient along the steps, whatever the data. So an
        # honest worker who loses weight by mistake regains it.
        changes, steps = sketches - averages[:, 0], averages[:, 1]
        cosines = -np.vecdot(normalize_rows(changes), normalize_rows(steps))
        known = np.sort(cosines[steps.any(axis=1)])
        is_mostly_convex = len(known) > faulty and np.median(known) > MIN_COSINE
        if is_mostly_convex:
            penalties -= COSINE_PENALTY_RATE * (cosines + MIN_COSINE)
        penalties = (PENALTY_DECAY * penalties).clip(0, MAX_PENALTY)

        prior = _apply_penalties(rule.share_among_duplicates(source, base), penalties, faulty)
        # A short mean can be convergence only if the losses of all honest workers are convex.
        may_converge = is_mostly_convex and known[faulty] > 0
        final = rule.filter_round(source, base, prior, SHORT_MEAN_FACTOR if may_converge else 0)
        result = _build_result(source, final)

        averages[:, 0] += (sketches - averages[:, 0]) / HISTORY_ROUNDS
        averages[:, 1] += (final / final.sum() @ sketches - averages[:, 1]) / HISTORY_ROUNDS
        for k in np.flatnonzero(source.is_valid):
            self._histories.pop(ids[k], None)
            self._histories[ids[k]] = float(penalties[k]), averages[k].copy()
        while len(self._histories) > MAX_REMEMBERED_WORKERS:
            del self._histories[next(iter(self._histories))]
        return result

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, as built-in types that `json` and `torch.save` can store."""
        workers = [
            {"id": worker_id, "penalty": penalty, "averages": averages.tolist()}
            for worker_id, (penalty, averages) in self._histories.items()
        ]
        return {"version": STATE_VERSION, "workers": workers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state. `faulty` is not part of it.

        Parameters
        ----------
        state : mapping
            A result of `state_dict`.
        """
        histories = {}
        try:
            if state["version"] != STATE_VERSION:
                raise ValueError(f"its version is {state['version']!r}, not {STATE_VERSION}")
            for worker in state["workers"]:
                penalty = float(worker["penalty"])
                averages = np.array(worker["averages"], float).reshape(2, SKETCH_SIZE)
                if not (0 <= penalty <= MAX_PENALTY and np.abs(averages).max() < MAX_SKETCH_ENTRY):
                    raise ValueError(f"worker {worker['id']!r} has a value out of range")
                histories[worker["id"]] = penalty, averages
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"state is not a result of state_dict(): {error!r}") from error
        self._histories = histories

    def __repr__(self) -> str:
        return (
            f"Aggregator(faulty={self.faulty}) with the history of {len(self._histories)} workers"
        )


def _apply_penalties(base: Array, penalties: Array, faulty: int) -> Array:
    """Lower the weights of the f workers with the largest penalties."""
    if not faulty:
        return base
    threshold = max(find_kth_largest(penalties[base > 0], faulty), MIN_PENALTY)
    weights = base * np.exp(np.minimum(threshold - penalties, 0))
    excess, base_excess = (
        np.sort(each)[-faulty:].sum() - MAX_FAULTY_SHARE * each.sum() for each in (weights, base)
    )
    if excess <= 0:
        return weights
    # The excess is convex in the weights, so this mixture has none, or is `base` itself.
    return weights + excess / (excess - min(base_excess, 0)) * (base - weights)


def _build_result(source: ModelUpdates, weights: Array) -> Aggregate:
    weights = weights / weights.sum()
    all_weights = np.zeros(source.worker_count)
    all_weights[source.workers] = weights
    spread = source.radius * compute_spread(source.grams[0][:-1, :-1], weights)
    certificate = AggregateCertificate(all_weights, source.faulty, spread)
    return Aggregate(source.combine_updates(weights), certificate, source.rejected)


def _check_faulty(faulty: object) -> int:
    if isinstance(faulty, bool) or not isinstance(faulty, Integral):
        raise TypeError(f"faulty must be a whole number of workers: got {faulty!r}")
    if int(faulty) < 0:
        raise ValueError(f"faulty must be at least 0: got {faulty}")
    return int(faulty)


def _check_worker_ids(worker_ids: Any, worker_count: int) -> list[Hashable]:
    if worker_ids is None:
        return list(range(worker_count))
    if isinstance(worker_ids, str | set) or not np.iterable(worker_ids):
        raise TypeError(f"worker_ids must be a sequence of identifiers: got {worker_ids!r}")
    # A tensor hashes by identity, and a NumPy scalar cannot be stored as JSON.
    ids = [each.tolist() if hasattr(each, "tolist") else each for each in worker_ids]
    if len(ids) != worker_count:
        raise ValueError(f"worker_ids has {len(ids)} entries for {worker_count} updates")
    try:
        worker_id, count = Counter(ids).most_common(1)[0]
    except TypeError as error:
        raise TypeError(f"worker_ids must be hashable: {error}") from error
    if count > 1:
        raise ValueError(f"worker_ids must be distinct: {worker_id!r} occurs {count} times")
    return ids
