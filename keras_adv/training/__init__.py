"""What `train.py` does: recipes, architectures, run folders."""
