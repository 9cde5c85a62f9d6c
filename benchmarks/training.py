"""Training under attack."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits

import sdpmean as sm
from benchmarks.aggregation import FAULTY, WORKERS, create_byzfl_rules
from benchmarks.harness import Table

STEPS, LEARNING_RATE, TRAINING_ROWS = 300, 0.3, 1340
# A network of 64 pixels, 32 hidden units and 10 classes, stored as one vector.
LAYER_SHAPES = (64, 32), (32,), (32, 10), (10,)
LAYER_ENDS = np.cumsum([np.prod(shape) for shape in LAYER_SHAPES])
# Beyond this the run has diverged, and is scored as it stands.
MAX_PARAMETER = 1e6
DELAY_STEPS = 20
RUN_COUNT = 3
MOMENTUM_METHOD = "Each honest worker sends a moving average of its gradients, with momentum 0.9."
CONVERGENCE_METHOD = "A weight decay of 0.03 brings the honest mean near 0 within the 300 steps."


@dataclass
class AttackerState:
    """What the attackers know beyond the honest updates."""

    rng: np.random.Generator
    # One fixed random vector per attacker, of length about 1.
    offsets: np.ndarray
    step: int = 0
    # The parameters less their initial values, and a moving average of the honest mean.
    displacement: np.ndarray | float = 0.0
    delayed_mean: np.ndarray | float = 0.0


def scale_mean(factor):
    return lambda honest, state: factor * honest.mean(axis=0)


def shift_by_deviations(z):
    return lambda honest, state: honest.mean(axis=0) - z * honest.std(axis=0)


def attack_late(honest, state):
    return -10 * honest.mean(axis=0) if state.step >= 250 else honest[:: len(honest) // FAULTY]


def attack_alternately(honest, state):
    return (-10 if state.step % 2 else 10) * honest.mean(axis=0)


def split_directions(factor, direction_count):
    """Give each attacker every `direction_count`-th entry of the shift that `scale_mean` makes."""
    groups = np.arange(FAULTY)[:, None] % direction_count
    is_attacked = np.arange(LAYER_ENDS[-1]) % direction_count == groups
    factors = (1 + (factor - 1) * direction_count * is_attacked).astype(np.float32)
    return lambda honest, state: factors * honest.mean(axis=0)


def steer_mean(honest, state):
    """Cancel the honest mean, and leave a small multiple of one honest offset in its place."""
    mean = honest.mean(axis=0)
    return -4 * mean + 0.1 * (honest[0] - mean)


def cancel_with_delay(honest, state):
    """Follow the honest mean in each step, as a convex loss would, and cancel its average."""
    mean = honest.mean(axis=0)
    state.delayed_mean += (mean - state.delayed_mean) * (1 / DELAY_STEPS if state.step else 1)
    return mean - 5 * state.delayed_mean


def disguise(attack, kind="balanced", length=1.0):
    """Add an offset per attacker, `length` times as long as an honest worker's from the mean."""

    def attack_in_disguise(honest, state):
        radius = np.median(np.linalg.norm(honest - honest.mean(axis=0), axis=1))
        if kind == "fresh":
            offsets = draw_offsets(state.rng)
        elif kind == "honest":
            offsets = (honest[::4] + honest[2::4]) / (np.sqrt(2) * radius)
        else:
            offsets = state.offsets
        if kind in ("balanced", "honest"):
            offsets = (offsets - offsets.mean(axis=0)) * np.sqrt(FAULTY / (FAULTY - 1))
        return attack(honest, state) + length * radius * offsets

    return attack_in_disguise


def draw_offsets(rng):
    return rng.standard_normal((FAULTY, LAYER_ENDS[-1]), np.float32) / np.sqrt(LAYER_ENDS[-1])


ATTACKS = {
    "none": None,
    **{f"-{k} x mean": scale_mean(-k) for k in (1, 3, 5, 10, 20, 100)},
    "a little is enough, 1": shift_by_deviations(1),
    "a little is enough, 1.5": shift_by_deviations(1.5),
    "mimic": lambda honest, state: honest[0],
    "late": attack_late,
    "alternating": attack_alternately,
    "-5 x mean, 3 directions": split_directions(-5, 3),
    "-10 x mean, 5 directions": split_directions(-10, 5),
    **{f"disguised: -{k} x mean": disguise(scale_mean(-k)) for k in (2, 4, 5, 20)},
    "disguised: a little is enough, 1": disguise(shift_by_deviations(1)),
    "disguised: a little is enough, 1.5": disguise(shift_by_deviations(1.5)),
    "-4 x mean, small independent offsets": disguise(scale_mean(-4), "independent", 0.3),
    "-4 x mean, fresh offsets": disguise(scale_mean(-4), "fresh"),
    "-4 x mean, honest offsets": disguise(scale_mean(-4), "honest"),
    "negated workers": lambda honest, state: -honest[:FAULTY],
    "disguised: steered": disguise(steer_mean),
    "disguised: convex": disguise(lambda honest, state: 0.2 * state.displacement),
    "disguised: delayed": disguise(cancel_with_delay),
}
SHORT_ATTACK_LIST = "none", "-5 x mean", "disguised: -4 x mean", "disguised: a little is enough, 1"
MOMENTUM_ATTACK_LIST = *SHORT_ATTACK_LIST, "late", "-5 x mean, 3 directions", "disguised: delayed"


def create_rule(name):
    """Return a function from a matrix of updates to one; an `Aggregator` starts with no history."""
    aggregator, caf = sm.Aggregator(faulty=FAULTY), create_byzfl_rules(FAULTY)["`CAF`"]
    return {
        "`Aggregator`": lambda updates: aggregator.aggregate_round(updates).value,
        "`aggregate`": lambda updates: sm.aggregate(updates, faulty=FAULTY).value,
        "`CAF`": lambda updates: caf(torch.from_numpy(updates)).numpy(),
        "plain mean": lambda updates: updates.mean(axis=0),
    }[name]


RULE_NAMES = "`Aggregator`", "`aggregate`", "`CAF`", "plain mean"


@cache
def load_images():
    images, labels = load_digits(return_X_y=True)
    return (images / 16).astype(np.float32), labels


def compute_gradients(layers, images, targets):
    """Return each worker's gradient of the cross-entropy, given one stack of rows per worker."""
    hidden = np.maximum(images @ layers[0] + layers[1], 0)
    logits = hidden @ layers[2] + layers[3]
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    output_errors = (odds / odds.sum(axis=-1, keepdims=True) - targets) / images.shape[1]
    hidden_errors = (output_errors @ layers[2].T) * (hidden > 0)
    gradients = (
        *(images.mT @ hidden_errors, hidden_errors.sum(axis=1)),
        *(hidden.mT @ output_errors, output_errors.sum(axis=1)),
    )
    return np.hstack([gradient.reshape(len(images), -1) for gradient in gradients])


def train(rng, rule_name, attack_name, is_sorted, momentum, weight_decay=0, steps=STEPS):
    """Return the test accuracy in percent."""
    torch.manual_seed(int(rng.integers(2**32)))
    rule, attack = create_rule(rule_name), ATTACKS[attack_name]
    images, labels = load_images()
    train_rows, test_rows = np.split(rng.permutation(len(labels)), [TRAINING_ROWS])
    if is_sorted:
        train_rows = train_rows[labels[train_rows].argsort(kind="stable")]
    honest_count = WORKERS - FAULTY if attack else WORKERS
    shards = train_rows[: TRAINING_ROWS - TRAINING_ROWS % honest_count].reshape(honest_count, -1)
    shard_images, shard_targets = images[shards], np.eye(10, dtype=np.float32)[labels[shards]]

    parameters = rng.uniform(-1, 1, LAYER_ENDS[-1]).astype(np.float32)
    parameters[: LAYER_ENDS[1]] /= np.sqrt(64)
    parameters[LAYER_ENDS[1] :] /= np.sqrt(32)
    layers = list(map(np.reshape, np.split(parameters, LAYER_ENDS[:-1]), LAYER_SHAPES, strict=True))
    state, initial_parameters = AttackerState(rng, draw_offsets(rng)), parameters.copy()

    updates = np.zeros((WORKERS, len(parameters)), np.float32)
    honest = updates[:honest_count]
    for step in range(steps):
        gradients = compute_gradients(layers, shard_images, shard_targets)
        honest += (1 - momentum) * (gradients + weight_decay * parameters - honest)
        if attack:
            state.step, state.displacement = step, parameters - initial_parameters
            updates[honest_count:] = attack(honest, state)
        parameters -= LEARNING_RATE * rule(updates)
        if np.abs(parameters).max() > MAX_PARAMETER:
            break
    logits = np.maximum(images[test_rows] @ layers[0] + layers[1], 0) @ layers[2] + layers[3]
    return 100 * np.mean(logits.argmax(axis=1) == labels[test_rows])


def train_all_rules(rng, attack_name, *setting):
    """Train with every rule on the same data and initial model."""
    seed = rng.integers(2**32)
    return [train(np.random.default_rng(seed), rule, attack_name, *setting) for rule in RULE_NAMES]


def run_suite(context):
    torch.set_num_threads(1)
    steps = context.select_size(STEPS, 1)
    method = (
        "Test accuracy in percent on scikit-learn's digits, after 300 steps of a 64-32-10 network. "
        "Of 25 workers, 5 attack with full knowledge of the others' updates; with no attack all 25 "
        'hold data. "A little is enough" sends the honest mean less that many coordinate '
        'deviations, and "mimic" copies one worker. "Late" copies honest workers and sends -10 x '
        'mean from step 250; "alternating" switches between 10 and -10 x mean. With several '
        "directions, each attacker shifts its own share of the entries. Disguised attackers each "
        "add a fixed random offset as long as an honest deviation, and the offsets sum to 0. "
        "Independent offsets do not sum to 0, fresh ones are drawn in each step, and honest ones "
        'are mixtures of honest deviations. "Negated workers" cancel five honest ones. "Steered" '
        "cancels the mean and leaves a little of one worker's deviation, "
        '"convex" pulls toward the initial model, and "delayed" sends the mean less 5 times its '
        f"average over {DELAY_STEPS} steps. `CAF` is ByzFL's. Each figure on this page is the mean "
        f"of {RUN_COUNT} runs."
    )
    for title, description, attack_names, *setting in (
        ("Label-sorted data", method, ATTACKS, True, 0, 0),
        ("Label-sorted data, with momentum", MOMENTUM_METHOD, MOMENTUM_ATTACK_LIST, True, 0.9, 0),
        ("Evenly mixed data", "The rows are dealt at random.", SHORT_ATTACK_LIST, False, 0, 0),
        ("Evenly mixed data, with momentum", MOMENTUM_METHOD, SHORT_ATTACK_LIST, False, 0.9, 0),
        ("Label-sorted data, to convergence", CONVERGENCE_METHOD, ["none"], True, 0, 0.03),
    ):
        table, accuracies = Table(title, description, ("attack", *RULE_NAMES)), []
        for name in attack_names:
            trials = context.run_trials(train_all_rules, name, *setting, steps, count=RUN_COUNT)
            accuracies.append(trials.mean(axis=0))
            table.add(name, *accuracies[-1])
        if len(accuracies) > 1:
            table.add("**worst**", *np.min(accuracies, axis=0))
        yield table
