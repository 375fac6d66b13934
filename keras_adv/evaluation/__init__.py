"""Robustness figures, and the reasons to doubt them."""
