"""Where an attack may go: norms, bounds and masks."""
