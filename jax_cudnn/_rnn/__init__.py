"""Recurrent layers."""

from jax_cudnn._rnn.api import gru, lstm, rnn
from jax_cudnn._rnn.weights import CellWeights, init_weights

__all__ = ["CellWeights", "gru", "init_weights", "lstm", "rnn"]
