"""Recurrent layers, CTC, the convolution data gradient and divisive normalization as JAX primitives."""

from jax_cudnn._conv import conv_data_grad as conv_data_grad
from jax_cudnn._conv import conv_transpose as conv_transpose
from jax_cudnn._core.explain import explain as explain
from jax_cudnn._core.export import export_checks as export_checks
from jax_cudnn._core.export import register_targets as register_targets
from jax_cudnn._ctc import LabelSpans as LabelSpans
from jax_cudnn._ctc import ctc_align as ctc_align
from jax_cudnn._ctc import ctc_greedy_decode as ctc_greedy_decode
from jax_cudnn._ctc import ctc_label_spans as ctc_label_spans
from jax_cudnn._ctc import ctc_loss as ctc_loss
from jax_cudnn._norm import divisive_normalization as divisive_normalization
from jax_cudnn._norm import local_response_normalization as local_response_normalization
from jax_cudnn._rnn import CellWeights as CellWeights
from jax_cudnn._rnn import gru as gru
from jax_cudnn._rnn import init_weights as init_weights
from jax_cudnn._rnn import lstm as lstm
from jax_cudnn._rnn import rnn as rnn
