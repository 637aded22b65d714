"""Imported only while `torch.compile` traces, because it imports Dynamo."""

import dataclasses

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_required() -> bool:
    """Whether a graph break would raise. Dynamo has no public way to ask."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        tracer = InstructionTranslator.current_tx()
        if tracer.one_graph and torch.__version__.startswith("2.9."):
            # Later releases allow shapes that depend on values in such a graph by themselves.
            shapes = tracer.output.shape_env
            shapes.settings = dataclasses.replace(
                shapes.settings, allow_dynamic_output_shape_ops=True
            )
        return bool(tracer.one_graph)
    except (ImportError, AttributeError):
        return True  # always right, if slower
