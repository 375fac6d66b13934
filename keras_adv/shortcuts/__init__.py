"""Faster ways to the same outputs and input gradients. Verdicts never go through them."""
