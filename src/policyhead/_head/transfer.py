"""Reads a number from the device without stalling it."""

import torch
from torch import Tensor


class Transfer:
    """An integer on its way to the host. Work queued meanwhile hides the wait."""

    def __init__(self, number: Tensor) -> None:
        self._number = number.to("cpu", non_blocking=number.is_cuda)
        self._arrival = torch.cuda.current_stream().record_event() if number.is_cuda else None

    def wait(self) -> int:
        if self._arrival is not None:
            self._arrival.synchronize()  # a host sync, which each caller accounts for
        return int(self._number)
