"""Divisive and local response normalization."""
