"""The operations on `[rows, V]` matrices, once in Triton and once in PyTorch."""
