"""The forms that XLA runs fastest on a CPU."""
