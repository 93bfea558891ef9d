"""Connectionist temporal classification: the loss, forced alignment and greedy decoding."""

from jax_cudnn._ctc.api import ctc_align, ctc_greedy_decode, ctc_label_spans, ctc_loss
from jax_cudnn._ctc.paths import LabelSpans

__all__ = ["LabelSpans", "ctc_align", "ctc_greedy_decode", "ctc_label_spans", "ctc_loss"]
