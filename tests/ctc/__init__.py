"""The CTC loss and its paths."""
