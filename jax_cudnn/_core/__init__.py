"""What every operation shares: argument checks, dispatch, and the factory that makes primitives."""
