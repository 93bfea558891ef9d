"""Decoding in plain Python: backoff as its formula reads, a prefix search over tuples, and Levenshtein's table."""

import collections
import dataclasses
import math

import numpy as np


@dataclasses.dataclass
class Model:
    """`entries` maps each n-gram, a tuple of words, to its log-probability and its backoff or None, to base 10."""

    entries: dict
    vocabulary: list

    def __post_init__(self):
        self.order = max(map(len, self.entries))

    def text(self):
        """The model as KenLM would write it."""
        orders = [[ngram for ngram in self.entries if len(ngram) == n] for n in range(1, self.order + 1)]
        lines = ["\\data\\", *(f"ngram {n}={len(ngrams)}" for n, ngrams in enumerate(orders, 1))]
        for n, ngrams in enumerate(orders, 1):
            lines += ["", f"\\{n}-grams:"]
            for ngram in ngrams:
                log_prob, backoff = self.entries[ngram]
                lines.append(f"{log_prob}\t{' '.join(ngram)}" + ("" if backoff is None else f"\t{backoff}"))
        return "\n".join([*lines, "", "\\end\\", ""])

    def _log10(self, history, word):
        if (*history, word) in self.entries:
            return self.entries[(*history, word)][0]
        if not history:
            return -100
        return (self.entries.get(history, (0, 0))[1] or 0) + self._log10(history[1:], word)

    def log_prob(self, prefix, token):
        """Of a token after a prefix of tokens; None is the end of the sentence."""
        word = lambda token: self.vocabulary[token] if (self.vocabulary[token],) in self.entries else "<unk>"
        history = ("<s>", *map(word, prefix[-self.order :]))
        history = history[max(len(history) - self.order + 1, 0) :]
        return math.log(10) * self._log10(history, "</s>" if token is None else word(token))

    def sentence_log_prob(self, tokens):
        return sum(self.log_prob(tokens[:i], token) for i, token in enumerate([*tokens, None]))


def _log_add(a, b):
    return a if b == -math.inf else b if a == -math.inf else max(a, b) + math.log1p(math.exp(-abs(a - b)))


def beam_search(logits, beam_size, blank=0, model=None, lm_weight=0.5, insertion_bonus=0.0):
    """One unpadded row's `(prefix, score)` pairs, best first; and the least margin by which a prefix was dropped."""

    def weighted(prefix, token):
        log_prob = model.log_prob(prefix, token) if model and lm_weight else 0
        return log_prob if log_prob == -math.inf else lm_weight * log_prob

    beam, extra, margin = {(): (0.0, -math.inf)}, {(): 0.0}, math.inf
    for frame in np.asarray(logits, np.float64):
        total = np.logaddexp.reduce(frame)
        log_probs = (frame - (total if np.isfinite(total) else 0)).tolist()
        new = collections.defaultdict(lambda: [-math.inf, -math.inf])  # Paths that end in a blank, and the others.
        for prefix, (by_blank, by_token) in beam.items():
            either = _log_add(by_blank, by_token)
            new[prefix][0] = either + log_probs[blank]
            if prefix:
                new[prefix][1] = _log_add(new[prefix][1], by_token + log_probs[prefix[-1]])
            for token in set(range(len(frame))) - {blank}:
                grown, before = (*prefix, token), by_blank if prefix[-1:] == (token,) else either
                new[grown][1] = _log_add(new[grown][1], before + log_probs[token])
                extra[grown] = extra[prefix] + weighted(prefix, token) + insertion_bonus
        scores = {prefix: _log_add(*parts) + extra[prefix] for prefix, parts in new.items()}
        ranked = sorted((prefix for prefix in new if scores[prefix] > -math.inf), key=scores.get, reverse=True)
        if len(ranked) > beam_size:
            margin = min(margin, scores[ranked[beam_size - 1]] - scores[ranked[beam_size]])
        beam = {prefix: new[prefix] for prefix in ranked[:beam_size]}
    final = [(prefix, _log_add(*parts) + extra[prefix] + weighted(prefix, None)) for prefix, parts in beam.items()]
    return sorted((pair for pair in final if pair[1] > -math.inf), key=lambda pair: -pair[1]), margin


def edit_distance(a, b):
    costs = list(range(len(b) + 1))
    for i, seen in enumerate(a, 1):
        above, costs = costs, [i]
        for j, wanted in enumerate(b):
            costs.append(min(above[j] + (seen != wanted), above[j + 1] + 1, costs[j] + 1))
    return costs[-1]
