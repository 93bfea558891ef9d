"""CTC: the loss with its gradient beside PyTorch and Optax, and forced alignment beside torchaudio."""

from functools import partial
from typing import Any

import measure
import numpy as np
import optax
from measure import Row, jax, torch

import jax_cudnn as jc

# Name: T, B, V, L, and the ratio to reach.
LOSSES = {
    "letters": (150, 64, 28, 40, 3.5),
    "hanzi": (150, 64, 5000, 20, 2.5),
    "pieces": (500, 32, 1024, 100, 5),
    "long": (1000, 32, 32, 200, 7),
    "longest": (2000, 16, 32, 600, 7),
}


def draw(frames: int, batch: int, vocabulary: int, count: int) -> tuple[np.ndarray, ...]:
    """Logits, labels and both lengths, which are full."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((batch, frames, vocabulary), np.float32)
    labels = rng.integers(1, vocabulary, (batch, count), np.int32)
    return logits, labels, np.full(batch, frames, np.int32), np.full(batch, count, np.int32)


def with_gradient(loss: Any, logits: Any, *targets: Any) -> Any:
    losses, pullback = jax.vjp(lambda logits: loss(logits, *targets), logits)
    return losses, pullback(jax.numpy.ones_like(losses))[0]


def ours(fn: Any, implementation: str | None, logits: Any, labels: Any, frames: Any, counts: Any) -> Any:
    return fn(logits, labels, logit_lengths=frames, label_lengths=counts, implementation=implementation)


def optax_loss(logits: Any, labels: Any, frames: Any, counts: Any) -> Any:
    padding = lambda size, lengths: (np.arange(size)[None] >= lengths[:, None]).astype(np.float32)
    return optax.ctc_loss(logits, padding(logits.shape[1], frames), labels, padding(labels.shape[1], counts))


def torch_step(logits: Any, labels: Any, frames: list[int], counts: list[int]) -> Any:
    log_probs = logits.requires_grad_().log_softmax(2)
    losses = torch.nn.functional.ctc_loss(log_probs, labels, frames, counts, reduction="none")
    return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0].transpose(0, 1)


def loss_row(name: str, frames: int, batch: int, vocabulary: int, count: int, target: float) -> Row:
    logits, labels, *lengths = arrays = draw(frames, batch, vocabulary, count)
    row, arrays, lengths = Row(name, {}, {}, target), jax.device_put(arrays), [a.tolist() for a in lengths]
    time_major, on_device = torch.tensor(logits).transpose(0, 1).contiguous().cuda(), torch.tensor(labels).long().cuda()
    expected = torch_step(time_major.double(), on_device, *lengths)

    for choice in [None, "fused", "xla"] + ["cudnn"] * (count <= 255):
        step = partial(with_gradient, partial(ours, jc.ctc_loss, choice))
        row.ours[choice or "default"], peak, out = measure.time_jax(step, *arrays, short=choice in (None, "fused"))
        error = measure.check(f"{name}, {choice or 'default'}", out, expected, 1e-4)
        if choice is None:
            row.notes |= {"error": error, "MB": peak}

    # Given int32 labels on the host, PyTorch calls cuDNN where it can.
    peaks = []
    for peer, tokens in {"torch": on_device, "torch with host labels": torch.tensor(labels).flatten()}.items():
        step = partial(torch_step, time_major, tokens, *lengths)
        row.peers[peer], peak = measure.time_torch(step, time_major, tokens)
        peaks.append(peak)
        row.notes[f"{peer} error"] = measure.check(f"{name}, {peer}", step(), expected, 5e-2)
    row.peers["optax"], _, out = measure.time_jax(partial(with_gradient, optax_loss), *arrays)
    row.notes |= {"optax error": measure.check(f"{name}, optax", out, expected, 5e-2), "torch MB": min(peaks)}
    return row


def alignment_row() -> Row:
    from torchaudio.functional import forced_align

    logits, labels, *_ = arrays = draw(1000, 32, 32, 200)
    row, scores, tokens = Row("align", {}, {}, 10), torch.tensor(logits).cuda(), torch.tensor(labels).cuda()

    def row_by_row() -> list[Any]:
        return [forced_align(x[None], y[None]) for x, y in zip(scores.log_softmax(2), tokens)]

    row.peers["torchaudio"], row.notes["torch MB"] = measure.time_torch(row_by_row, scores, tokens)
    paths, frame_scores = (torch.cat(parts).cpu().numpy() for parts in zip(*row_by_row()))
    for choice in (None, "fused", "xla"):
        step = partial(ours, jc.ctc_align, choice)
        row.ours[choice or "default"], peak, out = measure.time_jax(
            step, *jax.device_put(arrays), short=choice != "xla"
        )
        error = measure.check(f"align, {choice or 'default'}", out[1], frame_scores.sum(1), 1e-5)
        agreement = float(np.mean(np.asarray(out[0]) == paths))  # Rounding may settle a near tie either way.
        if agreement < 0.99:
            raise AssertionError(f"align, {choice or 'default'}: only {agreement:.1%} of frames are as torchaudio's")
        if choice is None:
            row.notes |= {"error": error, "MB": peak, "frames that agree": agreement}
    return row


ROWS = {name: partial(loss_row, name, *sizes) for name, sizes in LOSSES.items()} | {"align": alignment_row}
