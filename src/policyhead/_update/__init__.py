"""A whole update: from rollouts to one optimizer step's gradient."""
