"""The scan compiler."""
