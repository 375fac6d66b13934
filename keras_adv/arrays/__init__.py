"""Batches of tensors, and NumPy data on its way to becoming them."""
