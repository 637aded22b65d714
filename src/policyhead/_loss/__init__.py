"""From log-probabilities to a loss: batches, weights, objectives and metrics."""
