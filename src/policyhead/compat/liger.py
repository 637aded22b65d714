"""Replaces the GRPO losses of Liger Kernel 0.8.7."""

import warnings

import torch
from torch import Tensor

from policyhead._head.api import linear_logprobs
from policyhead._head.records import Head
from policyhead._loss.batch import Batch
from policyhead._loss.losses import linear_policy_loss
from policyhead._loss.objective import Objective
from policyhead._runtime import checks
from policyhead._runtime.torch_modes import eager
from policyhead.compat import _liger_losses as losses
from policyhead.compat._arguments import renaming
from policyhead.compat._completions import Completions, last_columns

__all__ = [
    "LigerFusedLinearGRPOFunction",
    "LigerFusedLinearGRPOLoss",
    "fused_selective_log_softmax",
    "liger_fused_linear_grpo",
    "triton_grpo_loss",
]


class LigerFusedLinearGRPOLoss(torch.nn.Module):
    """A GRPO-family loss from hidden states, without the logits.

    The arguments are kept as attributes, and read at every call.

    Args:
        beta: the weight of the k3 KL from the reference.
        compiled: has no effect, as nothing here needs compiling.
        use_ref_model: a call must bring a reference. If False, the policy is its own, so the KL
            is 0 whatever the call brings.
        chunk_size: has no effect, as chunks are sized by memory.
        epsilon_low: the ratio's lower bound is 1 minus this.
        epsilon_high: its upper bound is 1 plus this; for `"cispo"`, this itself.
        loss_type: `"grpo"`, `"bnpo"`, `"dr_grpo"`, `"dapo"`, `"luspo"`, `"cispo"`, `"sapo"` or
            `"vespo"`. The last three take neither `delta` nor sequence-level ratios.
        max_completion_length: required for `"dr_grpo"`.
        importance_sampling_level: the ratio is the `"token"`'s, or its `"sequence"`'s geometric
            mean.
        sapo_temperature_pos: SAPO's tau where the advantage is positive; `_neg` elsewhere.
        temperature: divides the logits, the reference's too.
        delta: caps the ratio in the surrogate's unclipped branch.
        use_bias_correction_kl: multiply the KL by the ratio of that level, before any cap.
        vespo_k_pos: this and the next three are those of `objectives.vespo`.
    """

    def __init__(
        self,
        beta: float = 0.04,
        compiled: bool = True,
        use_ref_model: bool = True,
        chunk_size: int = 1,
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        temperature: float = 1.0,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
    ) -> None:
        super().__init__()
        checks.flag("compiled", compiled)
        checks.count("chunk_size", chunk_size)
        losses.check_shared(sapo_temperature_pos, sapo_temperature_neg, delta)
        self.beta = beta
        self.compiled = compiled
        self.use_ref_model = use_ref_model
        self.chunk_size = chunk_size
        self.epsilon_low = epsilon_low
        self.epsilon_high = epsilon_high
        self.loss_type = loss_type
        self.max_completion_length = max_completion_length
        self.importance_sampling_level = importance_sampling_level
        self.sapo_temperature_pos = sapo_temperature_pos
        self.sapo_temperature_neg = sapo_temperature_neg
        self.temperature = temperature
        self.delta = delta
        self.use_bias_correction_kl = use_bias_correction_kl
        self.vespo_k_pos = vespo_k_pos
        self.vespo_lambda_pos = vespo_lambda_pos
        self.vespo_k_neg = vespo_k_neg
        self.vespo_lambda_neg = vespo_lambda_neg

    def _objective(self) -> Objective:
        if self.loss_type == "dr_grpo" and self.max_completion_length is None:
            raise ValueError("loss_type='dr_grpo' needs max_completion_length")
        beta = checks.number("beta", self.beta, at_least=0)
        return losses.objective_for(
            self.loss_type,
            self.importance_sampling_level,
            epsilons=(("epsilon_low", self.epsilon_low), ("epsilon_high", self.epsilon_high)),
            delta=self.delta,
            sapo=(self.sapo_temperature_pos, self.sapo_temperature_neg),
            vespo=(
                self.vespo_k_pos,
                self.vespo_lambda_pos,
                self.vespo_k_neg,
                self.vespo_lambda_neg,
            ),
            beta=beta if self.use_ref_model else 0.0,
            use_bias_correction_kl=self.use_bias_correction_kl,
        )

    def _reference(
        self,
        ids: Tensor,
        mask: Tensor,
        logp: Tensor | None,
        hidden: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor | None:
        if not self.use_ref_model:
            return None
        if logp is not None:
            if hidden is not None:
                warnings.warn("ref_input is not used, as ref_per_token_logps is set", stacklevel=2)
            return logp if self.beta else None
        if hidden is None or weight is None:
            raise ValueError(
                "use_ref_model=True needs ref_per_token_logps, or ref_input and ref_weight"
            )
        if not self.beta:
            return None
        with torch.no_grad(), renaming(hidden="ref_input", weight="ref_weight", bias="ref_bias"):
            head = Head(weight, bias=bias)
            return linear_logprobs(hidden, head, ids, mask=mask, temperature=self.temperature).logp

    @eager
    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The loss, and token means of the KL (unless `beta` is 0) and of being clipped.

        Args:
            _input: `[B, T, H]`. Position t scores id t: nothing is shifted here.
            lin_weight: `[V, H]`.
            selected_token_ids: `[B, T]`.
            attention_mask: `[B, T]`, 1 where a token counts.
            advantages: `[B]`.
            bias: `[V]`.
            ref_per_token_logps: `[B, T]`; or give `ref_input`, `ref_weight` and `ref_bias`.
            old_per_token_logps: `[B, T]`. None means on-policy.
            vllm_is_ratio: `[B]`, `[B, 1]` or `[B, T]`. It weighs the policy term, not the KL.
            num_items_in_batch: `"dapo"`, `"cispo"` and `"vespo"` divide by this count over the
                world size. Without it they use the live tokens of this call on all ranks.
        """
        objective, ids, mask = self._objective(), selected_token_ids, attention_mask
        if checks.floats("_input", _input).dim() != 3:
            raise ValueError(f"_input must be [B, T, H], got {tuple(_input.shape)}")
        shape, device = _input.shape[:2], _input.device
        for name, value in (("selected_token_ids", ids), ("attention_mask", mask)):
            checks.shaped(name, checks.tensor(name, value, device), shape, "[B, T]")
        checks.shaped("advantages", checks.tensor("advantages", advantages), shape[:1], "[B]")
        live, dtype = mask.bool(), checks.accum_dtype(_input.dtype)
        if vllm_is_ratio is not None:
            vllm_is_ratio = losses.policy_weights(vllm_is_ratio, live, self.loss_type)
        divisors = losses.divisors(
            objective.reduction, live, dtype, self.max_completion_length, num_items_in_batch
        )
        with renaming(
            hidden="_input",
            weight="lin_weight",
            targets="selected_token_ids",
            mask="attention_mask",
            old_logp="old_per_token_logps",
            ref_logp="ref_per_token_logps",
        ):
            reference = (ref_per_token_logps, ref_input, ref_weight, ref_bias)
            batch = Batch(
                targets=ids,
                mask=mask,
                advantages=advantages,
                weights=live / divisors,
                old_logp=old_per_token_logps,
                ref_logp=self._reference(ids, mask, *reference),
                policy_weights=vllm_is_ratio,
            )
            head = Head(lin_weight, bias=bias)
            out = linear_policy_loss(_input, head, batch, objective, temperature=self.temperature)
        names = ("kl", "clip_fraction") if self.beta else ("clip_fraction",)
        return out.loss, tuple(
            out.metrics[name].to(out.loss.dtype) if name in out.metrics else out.loss.new_zeros(())
            for name in names
        )


@eager
def liger_fused_linear_grpo(
    _input: Tensor,
    weight: Tensor,
    selected_token_ids: Tensor,
    attention_mask: Tensor,
    advantages: Tensor,
    bias: Tensor | None = None,
    ref_per_token_logps: Tensor | None = None,
    old_per_token_logps: Tensor | None = None,
    ref_input: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    beta: float = 0.04,
    epsilon_low: float = 0.2,
    epsilon_high: float = 0.2,
    loss_type: str = "dapo",
    max_completion_length: int | None = None,
    importance_sampling_level: str = "token",
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    temperature: float = 1.0,
    compiled: bool = True,
    use_ref_model: bool = True,
    chunk_size: int = 1,
    vllm_is_ratio: Tensor | None = None,
    delta: float | None = None,
    use_bias_correction_kl: bool = False,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
    num_items_in_batch: Tensor | float | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`LigerFusedLinearGRPOLoss` as a function. That class describes the arguments."""
    module = LigerFusedLinearGRPOLoss(
        beta, compiled, use_ref_model, chunk_size, epsilon_low, epsilon_high, loss_type,
        max_completion_length, importance_sampling_level, sapo_temperature_pos,
        sapo_temperature_neg, temperature, delta, use_bias_correction_kl, vespo_k_pos,
        vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg,
    )  # fmt: skip
    with renaming(lin_weight="weight"):
        return module.forward(
            _input, weight, selected_token_ids, attention_mask, advantages, bias,
            ref_per_token_logps, old_per_token_logps, ref_input, ref_weight, ref_bias,
            vllm_is_ratio, num_items_in_batch,
        )  # fmt: skip


class LigerFusedLinearGRPOFunction:
    """For callers of Liger's autograd function: its `apply` is `liger_fused_linear_grpo`."""

    apply = staticmethod(liger_fused_linear_grpo)


@eager
def triton_grpo_loss(
    logits: Tensor,
    old_logp: Tensor | None,
    ref_logp: Tensor | None,
    completion_ids: Tensor,
    advantages: Tensor,
    completion_mask: Tensor | None = None,
    temperature: float = 0.9,
    beta: float = 0.04,
    eps_low: float = 0.2,
    eps_high: float = 0.4,
    inplace: bool = True,
    loss_type: str = "dapo",
    max_completion_length: int | None = None,
    importance_sampling_level: str = "token",
    reduce: bool = False,
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    vllm_is_ratio: Tensor | None = None,
    delta: float | None = None,
    use_bias_correction_kl: bool = False,
    num_items_in_batch: Tensor | float | None = None,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
) -> tuple[Tensor, Tensor | None, Tensor] | tuple[Tensor, list[Tensor]]:
    """`LigerFusedLinearGRPOLoss` from logits that exist already. That class has the options.

    Args:
        logits: `[B, T + 1, V]`. Position t scores id t, and the last is not used.
        old_logp: `[B, T]`. None means on-policy.
        ref_logp: `[B, T]`. Needed unless `beta` is 0.
        completion_ids: `[B, T]`.
        advantages: `[B]`.
        completion_mask: `[B, T]`, 1 where a token counts.
        inplace: the backward may write its gradient over the logits.
        max_completion_length: for `"dr_grpo"`; T if None.
        reduce: average the loss as `loss_type` does.

    Returns:
        `(loss, kl, is_clipped)`, each `[B, T]` and 0 where masked; or with `reduce`,
        `(loss, [kl, is_clipped])` with the last two as token means. If `beta` is 0, `kl` is None
        in the first form and left out of the second. Only the loss has a gradient.
    """
    names = ("completion_ids", "completion_mask")
    given = Completions(logits, completion_ids, completion_mask, names, temperature)
    objective = losses.objective_for(
        loss_type,
        importance_sampling_level,
        epsilons=(("eps_low", eps_low), ("eps_high", eps_high)),
        delta=delta,
        sapo=(sapo_temperature_pos, sapo_temperature_neg),
        vespo=(vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg),
        beta=beta,
        use_bias_correction_kl=use_bias_correction_kl,
    )
    if beta and ref_logp is None:
        raise ValueError("ref_logp is needed unless beta is 0")
    inputs = {"advantages": given.per_row("advantages", advantages)}
    if old_logp is not None:
        inputs["old_logp"] = given.per_token("old_logp", old_logp)
    if beta and ref_logp is not None:
        inputs["ref_logp"] = given.per_token("ref_logp", ref_logp)
    if vllm_is_ratio is not None:
        inputs["policy_weights"] = losses.policy_weights(vllm_is_ratio, given.live, loss_type)
    if reduce and not losses.mask_decides(objective.reduction, num_items_in_batch):
        inputs["divisors"] = losses.divisors(
            objective.reduction, given.live, given.dtype, max_completion_length, num_items_in_batch
        ).expand(given.shape)
    fusable = bool(reduce) or objective.scope == "token"
    padded = losses.Padded(objective, tuple(inputs), bool(reduce))
    loss, *reports = given.results(padded, list(inputs.values()), bool(inplace), fusable)
    return (loss, reports) if reduce else (loss, reports[0] if beta else None, reports[-1])


@eager
@torch.no_grad()
def fused_selective_log_softmax(
    logits: Tensor, input_ids: Tensor, temperature: float = 0.9, mask: Tensor | None = None
) -> Tensor:
    """Log-probabilities with no gradient: `[B, T]` in fp32, 0 where masked.

    Args:
        logits: `[B, T + 1, V]`. The last position is not used.
        input_ids: `[B, at least T]`. The last T are scored.
        temperature: divides the logits.
        mask: `[B, at least T]`. The last T are read.
    """
    ids = last_columns("input_ids", input_ids, logits)
    mask = None if mask is None else last_columns("mask", mask, logits)
    return Completions(logits, ids, mask, ("input_ids", "mask"), temperature).logp()
