"""A second model that runs each of the student's packs first, to give it a `Teacher`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from policyhead._head.records import Head, Teacher
from policyhead._hf import parallel
from policyhead._hf.layout import Layout
from policyhead._hf.runner import Runner
from policyhead._packing.packs import Pack
from policyhead._packing.take_rows import take_rows
from policyhead._runtime import undo


class TeacherModel:
    def __init__(self, runner: Runner, student: Layout) -> None:
        layout = runner.layout
        for name, each in (("model", student), ("teacher", layout)):
            if each.transform is None:
                raise ValueError(
                    f"a teacher needs the hidden states and the heads of both models, but the "
                    f"{name}'s logits are not those of a plain linear head"
                )
        if layout.outputs != student.outputs:
            raise ValueError(
                f"the model's vocabulary has {student.outputs} ids and the teacher's "
                f"{layout.outputs}, but they must be the same. If the extra ids are only padding, "
                "call resize_token_embeddings on the teacher"
            )
        self.runner, self.device = runner, student.device
        # Sharded weights are whole only during the head's own call, and the student's comes later.
        self._must_copy = parallel.shards_gradients(runner.wrapper)
        self._head: Head | None = None

    def _local_copy(self, head: Head) -> Head:
        if head.group is not None:
            raise ValueError("a teacher's head cannot be tensor-parallel")
        if head.adapter is not None and (self._must_copy or head.weight.device != self.device):
            raise ValueError(
                "the teacher's head carries an adapter, and is sharded or on another device than "
                "the student's; merge the adapter first"
            )

        def own(x: Tensor) -> Tensor:
            # Autograd cannot save a tensor from inference_mode, so every pass would copy it anew.
            return x.detach().to(self.device, copy=self._must_copy or x.is_inference())

        bias = None if head.bias is None else own(head.bias)
        return replace(head, weight=own(head.weight), bias=bias)

    @torch.no_grad()
    def run(self, pack: Pack, places: Tensor) -> Teacher:
        """Its hidden states at those places of the pack, and its head."""

        def take(states: Tensor, head: Any) -> Tensor:
            self._head = self._head or self._local_copy(head)
            return take_rows(states, places, self.runner.compute.backend)

        with undo.block():
            undo.on_exit(lambda: parallel.reshard(self.runner.wrapper))
            hidden = self.runner.run(pack, take)[0]
        assert self._head is not None
        return Teacher(hidden.to(self.device), self._head)
