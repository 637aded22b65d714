"""The vocabulary axis: hidden states or logits to log-probabilities, and back."""
