"""The trainer. `loop.py` is a run from start to end, and `update.py` the part to learn from."""
