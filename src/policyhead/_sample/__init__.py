"""Sampling on the weights that are being trained: from prompts to `Rollouts`."""
