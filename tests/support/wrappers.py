"""Tiny models under FSDP2 and DeepSpeed, on two gloo ranks."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def tensor_parallel(model):
    """A Llama whose MLPs are split over both ranks."""
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    split = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh, split | {"down_proj": RowwiseParallel()})
    return model


def sharded(model, grouping, **options):
    """The model under FSDP2. `grouping` says which unit holds the head."""
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    backbone, head = inner.model, inner.lm_head
    norm = backbone.norm if hasattr(backbone, "norm") else backbone.final_layernorm
    units = {
        "in the root": [],
        "alone": [backbone.embed_tokens, head],
        "with the norm": [backbone.embed_tokens, [norm, head]],
        "with the embedding": [[backbone.embed_tokens, head]],
        "with the embedding and the norm": [[backbone.embed_tokens, norm, head]],
    }
    options.setdefault("mesh", init_device_mesh("cpu", (2,)))
    for unit in [*backbone.layers, *units[grouping], model]:
        fully_shard(unit, **{"reshard_after_forward": True} | options)
    return model


def zero_config(steps, stage=3):
    deepspeed = pytest.importorskip("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles C++
    # Nothing stays gathered: every weight is released between its forward and its backward.
    limits = ("param_persistence_threshold", "max_reuse_distance", "max_live_parameters")
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": steps,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1 << 16}
        | {"stage3_gather_16bit_weights_on_model_save": True}
        | {f"stage3_{name}": 0 for name in (*limits, "prefetch_bucket_size")},
    }


def zero3(model, steps=2, stage=3):
    deepspeed = pytest.importorskip("deepspeed")
    optimizer, config = torch.optim.SGD(trained(model), lr=0.0), zero_config(steps, stage)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
