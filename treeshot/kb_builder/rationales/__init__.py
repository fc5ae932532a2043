"""Generate and verify reasoning for examples that have none."""
