"""The numbers of each recipe.

A recipe maps tags to numbers. The entries whose tags all describe the run so far apply in order, `always` first.
A tag is a trait of the task, `setting=value`, or a word of `_tags`. BUILD_NOTES.md says which numbers the papers state.
"""

from collections.abc import Collection, Mapping
from typing import Any

from dqn_jax.settings.fields import OWN, Settings

Recipe = dict[str, dict[str, Any]]


class Share(float):
    """Of a run's steps, in place of a number of them."""


_BEFORE_ANY: Recipe = {
    "always": dict(epsilon_steps=Share(0.1)),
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
_FOR_GAMES = dict(
    agent="pqn",
    precision="bfloat16",
    layer_norm=True,
    conv_norm=True,
    optimizer="muon",
    learning_rate=5e-4,
    final_rate_fraction=0.02,
    optimizer_epsilon=1e-6,
    max_grad_norm=10.0,
    learning_starts=4_096,
    replay_capacity=128_000,
    n_step=6,
    td_lambda=0.65,
)
_MUON = dict(learning_rate=2e-3, weight_decay=0.05)
_RAINBOW = dict(n_step=3, td_lambda=1.0)
_FAST: Recipe = {
    "always": dict(
        **_FOR_GAMES,
        **_ANY_UNITS,
        steps=400_000,
        num_envs=32,
        life_loss_terminal=True,
        hidden_sizes=(256,),
        target_period=2_000,
    ),
    "short": dict(
        agent="dqn",
        convolutions="nips2013",
        batch_size=64,
        update_period=32,
        n_step=5,
        td_lambda=1.0,
        epsilon_end=0.01,
        epsilon_steps=60_000,
        eval_epsilon=0.01,
    ),
    # In trials with Muon or bfloat16, more seeds learned to return Pong's ball but not to win every point.
    "short no_memory target_network": dict(
        num_envs=8,
        precision="float32",
        conv_norm=False,
        loss="huber",
        optimizer="adam",
        learning_rate=4e-4,
        optimizer_epsilon=1e-5,
        final_rate_fraction=0.1,
        max_grad_norm=0.0,
        batch_size=32,
        update_period=8,
        learning_starts=5_000,
        replay_capacity=100_000,
    ),
    "short target=stored": dict(n_step=32, td_lambda=0.92, replay_capacity=30_000, epsilon_steps=30_000),
    "long": dict(
        convolutions="nature2015", batch_size=128, update_period=64, epsilon_end=0.025, epsilon_steps=100_000
    ),
    "long target=stored": dict(n_step=16, td_lambda=0.75),
    "network=memory_transformer": dict(bounded_memory=True, replay_capacity=32_000, n_step=8, td_lambda=0.85),
    "optimizer=muon": _MUON,
    "agent=rainbow": _RAINBOW,
    "memory": dict(frame_stack=1, readout_size=256),
}
_MINATAR: Recipe = {
    "always": dict(
        **_FOR_GAMES,
        steps=5_000_000,
        num_envs=128,
        normalize_rewards=True,
        hidden_sizes=(128,),
        batch_size=256,
        update_period=128,
        target_period=4_096,
        epsilon_end=0.02,
        epsilon_steps=Share(0.2),
        explore_duration=4.0,
    ),
    "optimizer=muon": _MUON,
    "target=stored": dict(n_step=12),
    "memory": dict(width=32, patch_size=5, readout_size=128),
    "agent=rainbow": _RAINBOW,
}
_CONTROL = dict(
    steps=150_000,
    num_envs=8,
    **_ANY_UNITS,
    output_scale=10.0,
    n_step=5,
    replay_capacity=50_000,
    explore_duration=6.0,
    learning_rate=2e-3,
    final_rate_fraction=0.0,
    batch_size=64,
    target_period=200,
    epsilon_end=0.02,
)
_WITH_MEMORY = dict(
    num_envs=16,
    optimizer="muon",
    learning_rate=1e-3,
    max_grad_norm=10.0,
    batch_size=128,
    update_period=16,
    n_step=16,
    td_lambda=0.85,
    target_period=256,
    replay_capacity=16_000,  # the memories and returns of older steps are those of another policy
)
_TEXTBOOK = dict(n_step=1, batch_size=64, replay_capacity=50_000, epsilon_end=0.05)

RECIPES: dict[str, Recipe] = {
    "fast": _FAST,
    "minatar": _MINATAR,
    "control": {
        "always": _CONTROL,
        "distribution=c51": dict(value_min=-100.0, value_max=100.0),
        "distribution=qr": dict(atoms=32),
        "agent=pqn": dict(n_step=10, replay_capacity=10_000),
        # Its greedy actions seldom stray to a distant goal, so the random ones must find it.
        "agent=pqn measurements": dict(explore_duration=16.0, epsilon_steps=Share(0.3)),
        # Once the short replay holds no fall, some seeds end in a relapse.
        "agent=pqn pole_state prioritized=False": dict(replay_capacity=150_000, recency=3),
        "obs=positions": dict(steps=300_000, explore_duration=1.0),
        "pole_pictures": dict(
            steps=400_000,
            explore_duration=1.0,
            update_period=8,
            learning_rate=1e-3,
            target_period=500,
            replay_capacity=400_000,
            convolutions="small",
            width=24,
            patch_size=12,
        ),
        "our_memory": _WITH_MEMORY,
        "our_memory optimizer=muon": dict(weight_decay=0.05),
        "our_memory measurements": dict(gamma=0.995, epsilon_end=0.15),
        "our_memory measurements optimizer=muon": dict(weight_decay=0.1),
        # Enough random steps that the short replay always holds failures, at the track's ends too.
        "our_memory obs=positions": dict(epsilon_end=0.3),
        # This state needs no memory, so old steps can serve. Without them it forgets the track's ends.
        "our_memory pole_state prioritized=False": dict(
            replay_capacity=150_000, recency=3, blank_memory=0.25
        ),
        "our_memory pole_state optimizer=muon": dict(learning_rate=2.5e-3),
        # With a short replay, some seeds forget how to catch the pole just before the end.
        "our_memory pole_pictures": dict(steps=300_000, epsilon_end=0.1),
        "our_memory pole_pictures prioritized=False": dict(replay_capacity=300_000, recency=3),
        "our_memory pole_pictures optimizer=muon": dict(learning_rate=2e-3),
        "network=memory_transformer pole_pictures": dict(bounded_memory=True),
        "our_memory symbols": dict(
            width=32,
            readout_size=128,
            sequence_length=16,
            n_step=8,
            td_lambda=0.7,
            replay_capacity=150_000,
            time_limit_terminal=True,  # a memory counts steps, so no update corrects its value at the limit
        ),
        "obs=rendered": dict(patch_size=16),
        "pole_pictures no_memory": dict(frame_stack=4),
    },
    "textbook": {"always": _TEXTBOOK, "pole_pictures no_memory": dict(frame_stack=4)},
    "nips2013": {"always": _NIPS_2013, "env=ALE/SpaceInvaders": dict(frame_skip=3)},
    "nature2015": {"always": _NATURE_2015},
    "double2016": {"always": _DOUBLE_2016},
    "dueling2016": {"always": _DUELING_2016},
    "atari100k": {"always": _ATARI_100K},
}
_NOT_FOR_ATARI = ("control", "textbook", "minatar")
_LONGEST_SHORT_RUN = 500_000
_NEED_A_TARGET_NETWORK = {"target", "target_period", "target_tau", "munchausen", "distribution", "batch_loss"}


def default_recipe(traits: Collection[str]) -> str:
    return "fast" if "atari" in traits else "minatar" if "minatar" in traits else "control"


def default_agent(recipe: str, given: Mapping[str, Any], traits: Collection[str]) -> str:
    length = {"steps": given["steps"]} if "steps" in given else {}
    return agent_that_suits(numbers_for({"recipe": recipe} | length, traits).get("agent", "dqn"), given)


def agent_that_suits(unasked: str, given: Collection[str]) -> str:
    """An agent that the user did not ask for yields to a setting that needs another."""
    return "dqn" if unasked == "pqn" and _NEED_A_TARGET_NETWORK & set(given) else unasked


def numbers_for(chosen: Mapping[str, Any], traits: Collection[str]) -> dict[str, Any]:
    """What the recipe gives for a run with these settings of the agent's and the user's."""
    numbers: dict[str, Any] = {}
    for layer in (_BEFORE_ANY, RECIPES[chosen["recipe"]], _AFTER_ANY):
        for tags, values in layer.items():
            if set(tags.split()) <= _tags(Settings(**{**numbers, **chosen}), traits):
                numbers |= values
    return numbers


def _tags(s: Settings, traits: Collection[str]) -> set[str]:
    derived = {
        "always": True,
        "short": s.steps <= _LONGEST_SHORT_RUN,
        "long": s.steps > _LONGEST_SHORT_RUN,
        "memory": s.has_memory,
        "our_memory": s.network in ("memory_transformer", "lstm"),
        "pole_state": s.env == "CartPole-v1" and s.obs == "state" and s.wrappers == "",
        "pole_pictures": s.obs in ("pixels", "rendered"),
        "measurements": s.obs in ("state", "positions") and not {"images", "symbols"} & set(traits),
        "no_memory": not s.has_memory,
        "target_network": s.target != "stored",
        "screens": "atari" in traits or ("images" in traits and s.recipe not in _NOT_FOR_ATARI),
    }
    return {*traits, *(tag for tag in derived if derived[tag]), *(f"{k}={v}" for k, v in vars(s).items())}


def traits_of_name(env: str) -> frozenset[str]:
    """The traits that an environment's name shows without making it. `envs/task.py` explains them."""
    if env.startswith("ALE/"):
        return frozenset({"atari", "emulator", "images"})
    return traits_of_jax_name(env) if env.startswith(("pgx/", "gymnax/")) else frozenset()


def traits_of_jax_name(name: str) -> frozenset[str]:
    return frozenset({"jax", "minatar"} if "minatar" in name.lower() else {"jax"})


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
