"""The trainer. It uses the public API only; `update.py` is the part to read."""
