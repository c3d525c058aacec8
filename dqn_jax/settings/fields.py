"""Every setting of a run.

Each field is a JSON value, a flag and a keyword of `train`. Counts and periods are in agent steps summed
over environments. The defaults here are the plain choices; `recipes.py` lays its numbers over them.
A stored run that lacks a field gets this default, so a default never changes, and a new one means "as before".
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

MAX_COUNT = 2_000_000_000  # counters are 32-bit on the device
OWN = "own:"  # prefix of a value that only records the name of a user's object


class When(NamedTuple):
    """A condition under which a setting has an effect, given the settings and the task's traits."""

    text: str
    holds: Callable[[Any, Collection[str]], Any]
    strict: bool = False  # otherwise the setting is refused, and not recorded


def _when(name: str, *values: Any) -> When:
    text = f"{name}={' or '.join(values)}" if values else name
    return When(text, lambda s, _: getattr(s, name) in values if values else getattr(s, name))


_FEEDFORWARD = When(
    "the built-in feed-forward network", lambda s, _: not s.has_memory and s.torso == "builtin"
)
_CONVOLUTIONS = When(
    "the built-in feed-forward network, on images", lambda s, t: _FEEDFORWARD.holds(s, t) and "images" in t
)
_DENSE_LAYERS = When(
    "the built-in feed-forward network, or a head with a hidden layer",
    lambda s, t: _FEEDFORWARD.holds(s, t) or s.head_has_hidden_layer,
)
_MTQN = When("MTQN", lambda s, _: s.network == "memory_transformer")
_GATES = When("MTQN with gates", lambda s, t: _MTQN.holds(s, t) and s.gate != "residual")
_MEMORY = When("a network with memory", lambda s, _: s.has_memory)
_BUILT_IN_OPTIMIZER = When("a built-in optimizer", lambda s, _: not s.optimizer.startswith(OWN))
_FIXED_ATOMS = When(
    "distribution=c51 without normalize_rewards",
    lambda s, _: s.distribution == "c51" and not s.normalize_rewards,
)
_EMULATOR = When("an Atari game that is given by name", lambda _, t: "emulator" in t, strict=True)
_LIVES = When("an Atari game", lambda _, t: "atari" in t, strict=True)


def _setting(
    default: Any,
    doc: str,
    low: float = 0,
    high: float = MAX_COUNT,
    choices: tuple[str, ...] = (),
    *,
    positive: bool = False,
    free: bool = False,
    when: When | None = None,
) -> Any:
    """`free` settings leave training as it is, so they may change when a run is continued."""
    rules = dict(doc=doc, low=low, high=high, choices=choices, positive=positive, free=free, when=when)
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=rules)
    return dataclasses.field(default=default, metadata=rules)


def _choice(doc: str, *choices: str, when: When | None = None) -> Any:
    return _setting(choices[0], doc, choices=choices, when=when)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The resolved settings of one run."""

    # The run
    env: str = _setting("", "Gymnasium id, Atari game, pgx/ID, gymnax/ID, module:Id-v0 or module:function")
    env_kwargs: dict[str, Any] = _setting({}, "JSON object of arguments for the environment")
    wrappers: str = _setting("", "Gymnasium wrappers, innermost first, as module:Name,module:Other")
    eval_env: str = _setting("", "the environment that scores are taken in, if not the training one")
    obs: str = _choice("what a CartPole agent sees", "state", "positions", "pixels", "rendered")
    agent: str = _setting("dqn", "dqn, ddqn, dueling, mtqn, rainbow, pqn, or module:name of an Agent")
    recipe: str = _setting("control", "the set of numbers that the other settings start from")
    steps: int = _setting(100_000, "length of training, rounded up to a multiple of num_envs", 1)
    seed: int = _setting(0, "seed of the run, or of the first of several")
    seeds: int = _setting(1, "number of runs, with consecutive seeds", 1, 200, free=True)
    out: str = _setting("", "run folder; by default a new one under runs/", free=True)
    init_from: str = _setting("", "a run whose weights this one starts from")
    driver: str = _choice("host steps any environment; compiled runs a JAX one in XLA", "host", "compiled")
    num_envs: int = _setting(1, "environments stepped together", 1, 4096)
    subprocesses: bool = _setting(False, "step each Gymnasium environment in its own process", free=True)
    replay_on_device: bool = _setting(
        False, "keep the replay in accelerator memory", when=_when("driver", "host")
    )
    precision: str = _choice(
        "number format of the hidden layers' products",
        "float32",
        "bfloat16",
        when=When(
            "the feed-forward network, MTQN or Muon",
            lambda s, t: _FEEDFORWARD.holds(s, t) or _MTQN.holds(s, t) or s.optimizer == "muon",
        ),
    )

    # The algorithm: what an agent's name stands for
    network: str = _choice("kind of Q-network", "feedforward", "memory_transformer", "lstm", "recurrent")
    torso: str = _choice("the layers below the head: your own Flax module", "builtin")
    target: str = _choice("how the next state is valued", "max", "double", "stored")
    dueling: bool = _setting(False, "dueling head, Q = V + A - mean A")
    distribution: str = _choice("distributional head", "none", "c51", "qr", "iqn")
    noisy: bool = _setting(False, "explore with noisy dense layers in place of epsilon")
    prioritized: bool = _setting(False, "proportional prioritized replay")
    munchausen: bool = _setting(False, "Munchausen targets")
    batch_loss: str = _choice("the loss of a whole batch: your own function", "builtin")
    augment: str = _choice("what is done to a batch before an update: your own function", "none")
    after_update: str = _choice("what is done to the weights after an update: your own function", "none")
    explore: str = _choice("the exploration rule: your own function", "epsilon_greedy")

    # Targets and loss
    gamma: float = _setting(0.99, "discount per step", 0, 1)
    n_step: int = _setting(1, "rewards summed before bootstrapping", 1, 1000)
    td_lambda: float = _setting(
        1.0,
        "lambda of Q(lambda) within those steps; 1 for plain n-step returns",
        0,
        1,
        when=When("n_step above 1", lambda s, _: s.n_step > 1),
    )
    loss: str = _choice("loss on the TD error, or your own function", "squared", "huber")
    clip_rewards: bool = _setting(False, "train on the sign of rewards; scores stay raw")
    normalize_rewards: bool = _setting(False, "learn in a unit fitted to the rewards; Q-values stay in yours")
    target_period: int = _setting(500, "steps between target network updates; 0 for no target network")
    target_tau: float = _setting(
        1.0, "share of the online weights in each target update", 0, 1, positive=True
    )
    atoms: int = _setting(
        51,
        "atoms of c51, or quantiles of qr and iqn",
        2,
        1000,
        when=_when("distribution", "c51", "qr", "iqn"),
    )
    value_min: float = _setting(-10.0, "lowest atom of c51", -math.inf, when=_FIXED_ATOMS)
    value_max: float = _setting(10.0, "highest atom of c51", -math.inf, when=_FIXED_ATOMS)
    munchausen_temperature: float = _setting(
        0.03, "temperature of the soft policy", positive=True, when=_when("munchausen")
    )
    munchausen_scale: float = _setting(0.9, "weight of the log-policy bonus", 0, 1, when=_when("munchausen"))

    # Optimisation
    optimizer: str = _choice(
        "optimiser, or your own from Optax", "adam", "rmsprop", "centered_rmsprop", "muon"
    )
    learning_rate: float = _setting(1e-3, "step size at the start", positive=True)
    final_rate_fraction: float = _setting(
        1.0, "share of the learning rate left after decay_steps", 0, 1, when=_BUILT_IN_OPTIMIZER
    )
    decay_steps: int = _setting(0, "length of the learning rate and importance schedules; 0 for `steps`")
    optimizer_epsilon: float = _setting(
        1e-8, "the optimiser's stabilising constant", positive=True, when=_BUILT_IN_OPTIMIZER
    )
    rmsprop_decay: float = _setting(
        0.95,
        "decay of RMSProp's running averages",
        0,
        0.999999,
        when=_when("optimizer", "rmsprop", "centered_rmsprop"),
    )
    weight_decay: float = _setting(
        0.0, "share of each weight lost per unit of learning rate", when=_when("optimizer", "adam", "muon")
    )
    max_grad_norm: float = _setting(0.0, "clip the gradient to this norm; 0 for no clipping")
    batch_size: int = _setting(32, "transitions per update", 1, 65_536)
    update_period: int = _setting(4, "steps per update", 1)
    update_burst: int = _setting(1, "updates saved up and made together", 1, 4096)
    learning_starts: int = _setting(1000, "steps of random play before the first update")

    # Replay
    replay_capacity: int = _setting(1_000_000, "steps kept in the replay", 1)
    recency: int = _setting(
        1,
        "a drawn step's age, as a share of the replay, is a uniform number to this power; 1 draws all alike",
        1,
        10,
        when=When("a replay without priorities", lambda s, _: not s.prioritized),
    )
    priority_exponent: float = _setting(0.5, "alpha of prioritized replay", 0, 1, when=_when("prioritized"))
    importance_start: float = _setting(
        0.4, "beta of prioritized replay at the start; it rises to 1", 0, 1, when=_when("prioritized")
    )

    # Exploration
    epsilon_start: float = _setting(1.0, "chance of a random action at the start", 0, 1)
    epsilon_end: float = _setting(0.1, "chance of a random action after epsilon_steps", 0, 1)
    epsilon_steps: int = _setting(1_000_000, "steps over which epsilon falls")
    explore_duration: float = _setting(1.0, "mean steps that a random choice is held while epsilon falls", 1)
    noise_scale: float = _setting(
        0.5, "initial sigma of noisy layers, times the root of their inputs", when=_when("noisy")
    )

    # The network's shape
    frame_stack: int = _setting(1, "latest observations that the network sees", 1, 64)
    normalize: bool = _setting(False, "standardise inputs by their measured mean and spread")
    refit_inputs: bool = _setting(
        False, "go on measuring inputs after the warm-up, and bound them", when=_when("normalize")
    )
    convolutions: str = _choice(
        "layers for images", "auto", "nips2013", "nature2015", "data_efficient", "small", when=_CONVOLUTIONS
    )
    conv_norm: bool = _setting(False, "LayerNorm after each convolution", when=_CONVOLUTIONS)
    hidden_sizes: tuple[int, ...] = _setting(
        (64, 64), "widths of the dense layers, as in 64,64", 1, 16_384, when=_DENSE_LAYERS
    )
    layer_norm: bool = _setting(False, "LayerNorm after each hidden dense layer", when=_FEEDFORWARD)
    initializer: str = _choice("initial weights", "lecun", "uniform", "nips2013")
    output_scale: float = _setting(1.0, "factor on the head's output", positive=True)
    dueling_streams: bool = _setting(
        False, "give value and advantage each their own last hidden layer", when=_when("dueling")
    )
    shared_bias: bool = _setting(
        False,
        "one output bias for all actions",
        when=When("a plain head without noise", lambda s, _: not s.dueling and not s.noisy),
    )
    width: int = _setting(
        16,
        "size of an MTQN token, or of the LSTM",
        1,
        4096,
        when=_when("network", "memory_transformer", "lstm"),
    )
    attention_heads: int = _setting(2, "MTQN attention heads", 1, 64, when=_MTQN)
    blocks: int = _setting(1, "MTQN blocks", 1, 32, when=_MTQN)
    patch_size: int = _setting(
        0,
        "side of an MTQN patch in pixels; 0 fits it to the image",
        0,
        4096,
        when=When("MTQN, on images", lambda s, t: _MTQN.holds(s, t) and "images" in t),
    )
    readout_size: int = _setting(
        0, "width of a dense layer between MTQN's tokens and the head; 0 for none", 0, 16_384, when=_MTQN
    )
    gate: str = _choice(
        "MTQN's gate, or an ablation of it", "memory", "zeroed", "unread", "residual", when=_MTQN
    )
    bounded_memory: bool = _setting(False, "keep MTQN's memory within -1 and 1", when=_GATES)
    sequence_length: int = _setting(8, "transitions per replayed sequence", 1, 4096, when=_MEMORY)
    blank_memory: float = _setting(
        0.0, "share of replayed sequences that start from an empty memory", 0, 1, when=_MEMORY
    )

    # The Atari protocol
    frame_skip: int = _setting(4, "emulator frames per step", 1, 60, when=_EMULATOR)
    max_pool: bool = _setting(True, "take the brighter of a step's last two frames", when=_EMULATOR)
    crop: bool = _setting(False, "resize to 110x84 and crop to 84x84, not straight to 84x84", when=_EMULATOR)
    sticky_actions: float = _setting(
        0.0, "chance that a frame repeats the previous action", 0, 1, when=_EMULATOR
    )
    noop_max: int = _setting(
        30, "a game starts with a random number of no-op frames below this", 0, 1000, when=_EMULATOR
    )
    life_loss_terminal: bool = _setting(False, "in training, do not bootstrap over a lost life", when=_LIVES)
    fire_reset: bool = _setting(
        False, "press FIRE at a game's start, but not after a lost life", when=_EMULATOR
    )
    max_episode_steps: int = _setting(0, "time limit in training; 0 for the environment's own", 0, 10**7)
    time_limit_terminal: bool = _setting(False, "in training, do not bootstrap over a time limit")

    # Evaluation and records
    eval_episodes: int = _setting(100, "episodes of the final evaluation; 0 skips it", 0, 10**6, free=True)
    eval_epsilon: float = _setting(0.0, "chance of a random action in evaluation", 0, 1, free=True)
    eval_max_steps: int = _setting(
        10_000, "cap on an evaluation episode, beside the environment's own", 1, 10**7, free=True
    )
    eval_period: int = _setting(0, "steps between evaluations during training; 0 for none", free=True)
    eval_steps: int = _setting(
        10_000, "length of an evaluation during training", 1, free=True, when=_when("eval_period")
    )
    held_out_states: int = _setting(256, "states on which mean max Q is measured", 1, 100_000, free=True)
    log_period: int = _setting(2_000, "steps between rows of metrics.csv, and callbacks", 1, free=True)
    checkpoint_period: int = _setting(100_000, "steps between checkpoints; 0 for only at a stop", free=True)
    checkpoint_seconds: float = _setting(
        120.0, "longest time between checkpoints", positive=True, free=True, when=_when("checkpoint_period")
    )
    figures: bool = _setting(True, "draw curve.png and, on CartPole, pole_angles.png", free=True)
    keep_checkpoint: bool = _setting(False, "keep the last checkpoint whatever its size", free=True)

    @property
    def has_memory(self) -> bool:
        return self.network != "feedforward"

    @property
    def head_has_hidden_layer(self) -> bool:
        """Whether the last of hidden_sizes belongs to the head."""
        return bool(self.hidden_sizes) and (
            (self.dueling and self.dueling_streams) or self.distribution == "iqn"
        )


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def is_free(name: str) -> bool:
    return FIELDS[name].metadata["free"]


def without_effect(s: Settings, traits: Collection[str]) -> dict[str, When]:
    """The settings that do nothing in this run, each with what it would need."""
    conditions = {name: field.metadata["when"] for name, field in FIELDS.items()}
    return {name: when for name, when in conditions.items() if when and not when.holds(s, traits)}
