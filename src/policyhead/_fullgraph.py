"""Imported only while `torch.compile` traces, because it imports Dynamo."""

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_required() -> bool:
    """Whether a graph break would raise. Dynamo has no public way to ask."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return bool(InstructionTranslator.current_tx().one_graph)
    except (ImportError, AttributeError):
        return True  # always right, if slower
