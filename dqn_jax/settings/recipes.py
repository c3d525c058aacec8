"""The numbers of each recipe.

A recipe maps tags to numbers. The entries whose tag describes the run apply in order, `always` first. A tag is
a trait of the task, `memory`, or `setting=value`. BUILD_NOTES.md says which numbers the papers state.
"""

from collections.abc import Collection
from typing import Any

from dqn_jax.settings.fields import OWN, Settings

Recipe = dict[str, dict[str, Any]]

_BEFORE_ANY: Recipe = {
    "screens": dict(
        frame_stack=4,
        clip_rewards=True,
        max_episode_steps=27_000,
        eval_max_steps=27_000,
        eval_episodes=30,
        eval_epsilon=0.05,
        log_period=10_000,
        width=64,
        attention_heads=4,
    ),
    "agent=rainbow": dict(n_step=3),
    "distribution=qr": dict(atoms=200),
    "distribution=iqn": dict(atoms=8),
    "network=lstm": dict(width=32),
    "jax": dict(driver="compiled"),
    "agent=pqn": dict(layer_norm=True, conv_norm=True, td_lambda=0.65),
}
_AFTER_ANY: Recipe = {
    "noisy=True": dict(epsilon_start=0.0, epsilon_end=0.0),
    "target=stored": dict(target_period=0),
    "stacked": dict(frame_stack=1),
    **{f"distribution={name}": dict(loss="squared") for name in ("c51", "qr", "iqn")},  # they have their own
}
_ANY_UNITS = dict(normalize=True, refit_inputs=True, normalize_rewards=True)

_NIPS_2013 = dict(
    steps=10_000_000,
    epsilon_steps=1_000_000,
    crop=True,
    max_pool=False,
    noop_max=0,
    convolutions="nips2013",
    hidden_sizes=(256,),
    initializer="nips2013",
    gamma=0.95,
    optimizer="rmsprop",
    learning_rate=2e-4,
    rmsprop_decay=0.99,
    optimizer_epsilon=1e-6,
    update_period=1,
    learning_starts=100,
    target_period=0,
    eval_period=50_000,
    held_out_states=3_200,
)
_NATURE_2015 = dict(
    steps=50_000_000,
    epsilon_steps=1_000_000,
    life_loss_terminal=True,
    convolutions="nature2015",
    hidden_sizes=(512,),
    dueling_streams=True,
    initializer="uniform",
    loss="huber",
    optimizer="centered_rmsprop",
    learning_rate=2.5e-4,
    optimizer_epsilon=0.01 / 32**2,
    learning_starts=50_000,
    target_period=10_000,
    eval_max_steps=4_500,
    eval_period=250_000,
    held_out_states=500,
)
_DOUBLE_2016 = _NATURE_2015 | dict(
    agent="ddqn", target_period=30_000, epsilon_end=0.01, shared_bias=True, eval_epsilon=0.001
)
_DUELING_2016 = _DOUBLE_2016 | dict(
    agent="dueling", learning_rate=6.25e-5, max_grad_norm=10.0, shared_bias=False, eval_max_steps=27_000
)
_ATARI_100K = dict(
    agent="rainbow",
    steps=100_000,
    life_loss_terminal=True,
    convolutions="data_efficient",
    hidden_sizes=(256,),
    dueling_streams=True,
    initializer="uniform",
    n_step=20,
    loss="huber",
    learning_rate=1e-4,
    optimizer_epsilon=1.5e-4,
    max_grad_norm=10.0,
    noise_scale=0.1,
    update_period=1,
    learning_starts=1_600,
    target_period=2_000,
    replay_capacity=100_000,
    epsilon_end=0.01,
    epsilon_steps=2_000,
    eval_epsilon=0.001,
)
_FAST = dict(
    steps=400_000,
    **_ANY_UNITS,
    num_envs=8,
    life_loss_terminal=True,
    convolutions="nips2013",
    hidden_sizes=(256,),
    layer_norm=True,
    n_step=5,
    loss="huber",
    learning_rate=4e-4,
    optimizer_epsilon=1e-5,
    final_rate_fraction=0.1,
    update_period=8,
    learning_starts=5_000,
    target_period=2_000,
    replay_capacity=100_000,
    epsilon_end=0.01,
    epsilon_steps=60_000,
    eval_epsilon=0.01,
)
_CONTROL = dict(
    steps=150_000,
    num_envs=8,
    **_ANY_UNITS,
    output_scale=10.0,
    n_step=5,
    sequence_length=4,
    replay_capacity=50_000,
    explore_duration=6.0,
    learning_rate=2e-3,
    final_rate_fraction=0.0,
    batch_size=64,
    target_period=200,
    epsilon_end=0.02,
)
_TEXTBOOK = dict(n_step=1, batch_size=64, replay_capacity=50_000, epsilon_end=0.05)

RECIPES: dict[str, Recipe] = {
    "fast": {"always": _FAST},
    "control": {
        "always": _CONTROL,
        "distribution=c51": dict(value_min=-100.0, value_max=100.0),
        "distribution=qr": dict(atoms=32),
        "agent=pqn": dict(n_step=10, replay_capacity=10_000),
        "memory": dict(learning_rate=1e-3),
        "obs=positions": dict(steps=300_000, explore_duration=1.0, learning_rate=2e-3, sequence_length=8),
        "obs=pixels": dict(
            steps=400_000,
            explore_duration=1.0,
            update_period=8,
            learning_rate=1e-3,
            target_period=500,
            sequence_length=8,
            replay_capacity=400_000,
            convolutions="small",
            width=24,
            patch_size=12,
        ),
        "still_pixels": dict(frame_stack=4),
    },
    "textbook": {"always": _TEXTBOOK, "still_pixels": dict(frame_stack=4)},
    "nips2013": {"always": _NIPS_2013, "env=ALE/SpaceInvaders": dict(frame_skip=3)},
    "nature2015": {"always": _NATURE_2015},
    "double2016": {"always": _DOUBLE_2016},
    "dueling2016": {"always": _DUELING_2016},
    "atari100k": {"always": _ATARI_100K},
}
_NOT_FOR_ATARI = ("control", "textbook")


def default_recipe(traits: Collection[str]) -> str:
    return "fast" if "atari" in traits else "control"


def numbers_for(s: Settings, traits: Collection[str]) -> dict[str, Any]:
    """What the recipe gives for a run of which `s` has the agent's and the user's settings."""
    derived = {
        "always": True,
        "memory": s.has_memory,
        "still_pixels": s.obs == "pixels" and not s.has_memory,
        "screens": "atari" in traits or ("images" in traits and s.recipe not in _NOT_FOR_ATARI),
    }
    tags = {*traits, *(tag for tag in derived if derived[tag]), *(f"{k}={v}" for k, v in vars(s).items())}
    numbers: dict[str, Any] = {}
    for layer in (_BEFORE_ANY, RECIPES[s.recipe], _AFTER_ANY):
        for tag, values in layer.items():
            numbers |= values if tag in tags else {}
    return numbers


def traits_of_name(env: str) -> frozenset[str]:
    """The traits that an environment's name shows without making it. `envs/task.py` explains them."""
    if env.startswith("ALE/"):
        return frozenset({"atari", "emulator", "images"})
    return frozenset({"jax"} if env.startswith(("pgx/", "gymnax/")) else ())


def protocol(s: Settings) -> str:
    """The conditions that a score was obtained under. Scores compare only under equal ones."""
    shared = f"epsilon {s.eval_epsilon:g}, at most {s.eval_max_steps:,} steps"
    if s.eval_env:
        shared += f", in {s.eval_env.removeprefix(OWN)}"
    if "emulator" not in traits_of_name(s.eval_env or s.env):
        return shared
    sticky = 0.25 if s.eval_env.endswith("-v5") else s.sticky_actions
    return (
        f"{shared}, frame skip {s.frame_skip}, sticky actions {sticky:g}, "
        f"up to {max(s.noop_max - 1, 0)} no-ops, {'FIRE at the start' if s.fire_reset else 'no automatic FIRE'}, "
        f"whole games, life loss {'terminal in training' if s.life_loss_terminal else 'ignored'}"
    )
