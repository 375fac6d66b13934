"""`AdversarialModel`, and its objectives, metrics and callbacks."""
