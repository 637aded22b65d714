"""What every layer needs: argument checks, live tokens, process groups and PyTorch's modes."""
