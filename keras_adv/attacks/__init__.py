"""The attacks. Each is a Keras layer with `perturb` for tensors and `generate` for NumPy."""
