"""Tiny Hugging Face models, built from configs, and the truth about them from their own logits."""

import torch

import policyhead as ph

VOCAB = 67
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,  # logits large enough for a soft cap to matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": False},
    "qwen2": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "phi": {},  # its head has a bias
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": {"num_local_experts": 4, "experts_implementation": "eager"},
}


def is_recent():
    """Whether transformers is at least the release that the manual's list of layouts is for."""
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


def build(family="llama", device=DEVICE, **options):
    import transformers

    torch.manual_seed(1)
    options = _SIZES | FAMILIES.get(family, {}) | options
    if family == "gemma2" and "attn_implementation" not in options and not is_recent():
        options.setdefault("attn_logit_softcapping", None)  # its SDPA would ignore the cap
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    return model.to(device)


def with_lora(model, **options):
    import peft

    torch.manual_seed(2)
    options = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))


def with_verls_forward(model, model_type=None):
    """verl replaces the forward of the model's class, so the model first gets one of its own."""
    from transformers.modeling_outputs import CausalLMOutputWithPast
    from verl.models.transformers import monkey_patch

    if model_type == "qwen3_5":
        from transformers.models.qwen3_5 import modeling_qwen3_5

        # verl's output record derives from this one, which newer transformers no longer has.
        vars(modeling_qwen3_5).setdefault("Qwen3_5CausalLMOutputWithPast", CausalLMOutputWithPast)
    model.__class__ = type(type(model).__name__, (type(model),), {})
    model.config.model_type = model_type or model.config.model_type  # verl chooses by it
    monkey_patch.patch_forward_with_backends(model, True, "torch")
    return model


class Rollouts:
    """Four padded sequences, and one loss in three spellings. `rows` picks a rank's share."""

    temperature = 0.7

    def __init__(self, device=DEVICE, rows=slice(None)):
        generator = torch.Generator().manual_seed(3)
        ids = torch.randint(3, VOCAB - 4, (4, 9), generator=generator)
        attended = torch.arange(9) < torch.tensor([[9], [5], [7], [4]])
        mask = attended[:, 1:] & (torch.arange(8) >= 2)
        advantages = torch.tensor([1.0, -0.5, 0.7, -1.2])
        weights = mask / mask.sum() * (4 / len(ids[rows]))  # ranks average their gradients
        self.ids, attended, self.mask, self.advantages, self.weights = (
            x[rows].to(device) for x in (ids, attended, mask, advantages, weights)
        )
        self.targets = self.ids[:, 1:]
        self.inputs = {"input_ids": self.ids, "attention_mask": attended.long()}

    def loss_of(self, logp, entropy):
        ratio = (logp - logp.detach()).exp()
        return (self.weights * (-ratio * self.advantages[:, None] - 0.1 * entropy)).sum()

    def from_logits(self, logits):
        scores = (logits[:, :-1].double() / self.temperature).log_softmax(-1)
        logp = scores.gather(-1, self.targets[..., None])[..., 0]
        return logp * self.mask, -(scores.exp() * scores).sum(-1) * self.mask

    def logprobs(self, hidden, head):
        options = {"mask": self.mask, "temperature": self.temperature, "entropy": True}
        return ph.linear_logprobs(hidden[:, :-1], head, self.targets, **options)

    def policy_loss(self, hidden, head):
        batch = ph.Batch(
            targets=self.targets, mask=self.mask, advantages=self.advantages, weights=self.weights
        )
        objective = ph.objectives.with_entropy(ph.objectives.dapo(), 0.1)
        return ph.linear_policy_loss(
            hidden[:, :-1], head, batch, objective, temperature=self.temperature
        )

    def loss(self, model, way, **inputs):
        inputs = self.inputs | inputs
        if way == "logits":
            return self.loss_of(*self.from_logits(model(**inputs).logits))
        if way == "verl":
            out = model(**inputs, temperature=self.temperature, return_dict=True)
            return self.loss_of(out.log_probs[:, :-1], out.entropy[:, :-1])
        if way == "single pass":
            return model(**inputs, policyhead=self.policy_loss).loss
        out = model(**inputs, policyhead=self.logprobs)
        return self.loss_of(out.logp, out.entropy)


WAYS = ["logprobs", "single pass"]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [p.grad.clone() for p in model.parameters() if p.grad is not None]


def assert_same(actual, expected, tolerance=2e-5):
    """Each tensor's error, relative to its own norm or, if that is rounding, to the largest."""
    floor = 1e-2 * max(x.norm() for x in expected)
    assert floor > 0
    for ours, exact in zip(actual, expected, strict=True):
        error = (ours.double() - exact.double()).norm() / max(exact.norm(), floor)
        assert error <= tolerance, f"relative error {error:.3g} in a {tuple(exact.shape)} tensor"
