"""The model contract, its backends, and their assignment to the target, scorer and surrogate roles."""
