"""Beam search, language models and edit distance."""
