"""Recurrent layers, fused scans, CTC and transducer losses, transposed convolution and normalization for JAX."""

from jax_cudnn._conv import conv_data_grad, conv_transpose
from jax_cudnn._core.explain import explain
from jax_cudnn._core.export import export_checks, register_targets
from jax_cudnn._ctc import LabelSpans, ctc_align, ctc_greedy_decode, ctc_label_spans, ctc_loss
from jax_cudnn._decode import NGramModel, ctc_beam_search, edit_distance, read_arpa
from jax_cudnn._norm import divisive_normalization, local_response_normalization
from jax_cudnn._rnn import CellWeights, gru, init_weights, lstm, rnn
from jax_cudnn._rnnt import rnnt_joint_loss, rnnt_loss
from jax_cudnn._scan import fuse_scans, scan

__version__ = "0.1.0"

__all__ = [
    "CellWeights",
    "LabelSpans",
    "NGramModel",
    "conv_data_grad",
    "conv_transpose",
    "ctc_align",
    "ctc_beam_search",
    "ctc_greedy_decode",
    "ctc_label_spans",
    "ctc_loss",
    "divisive_normalization",
    "edit_distance",
    "explain",
    "export_checks",
    "fuse_scans",
    "gru",
    "init_weights",
    "local_response_normalization",
    "lstm",
    "read_arpa",
    "register_targets",
    "rnn",
    "rnnt_joint_loss",
    "rnnt_loss",
    "scan",
]
