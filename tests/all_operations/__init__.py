"""What every operation must do alike: transformations, sharding, tracing, limits and debugging."""
