"""The Q-networks, as Flax modules."""

from dqn_jax.networks.feedforward import MLP, ConvNet, Nature2015, Nips2013
from dqn_jax.networks.layers import Style
from dqn_jax.networks.memory import LSTM, MemoryTransformer
from dqn_jax.networks.output import DuelingHead, ImplicitHead, PlainHead
from dqn_jax.networks.q_network import QNetwork

__all__ = [
    "LSTM",
    "MLP",
    "ConvNet",
    "DuelingHead",
    "ImplicitHead",
    "MemoryTransformer",
    "Nature2015",
    "Nips2013",
    "PlainHead",
    "QNetwork",
    "Style",
]
