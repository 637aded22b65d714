"""`patch`, and the regrouping of TRL's optimizer steps, which builds on the whole update."""
