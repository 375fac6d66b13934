"""What `train.py` and `evaluate.py` do: recipes, architectures, run folders."""
