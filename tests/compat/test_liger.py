"""`compat.liger` against the installed Liger, over its options."""

import inspect
import itertools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from policyhead._backends import interface as backend
from policyhead.compat import liger
from tests.support import ranks, reference
from tests.support.compat_originals import liger as original
from tests.support.helpers import assert_grad, assert_grads, assert_values

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
B, T, H, V = 4, 5, 12, 37
CLIPPED = ["grpo", "bnpo", "dr_grpo", "dapo", "luspo"]
TOKEN_ONLY = ["cispo", "sapo", "vespo"]
LOSSES = [*itertools.product(CLIPPED, ["token", "sequence"]), *((x, "token") for x in TOKEN_ONLY)]
SHAPES = {
    "sapo_temperature_pos": 0.7,
    "sapo_temperature_neg": 1.6,
    "vespo_k_pos": 1.5,
    "vespo_lambda_pos": 2.5,
    "vespo_k_neg": 0.5,
    "vespo_lambda_neg": 1.2,
}


@pytest.fixture
def chosen(place, monkeypatch):
    """The drop-ins have no argument for the backend."""
    monkeypatch.setattr(backend, "choose", lambda *_: place.backend)


@dataclass
class Data:
    """Rows 0 and 1 have ratios above the clip and rows 2 and 3 below, under both signs of A."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    ids: torch.Tensor
    mask: torch.Tensor
    advantages: torch.Tensor
    old: torch.Tensor
    ref: torch.Tensor

    @classmethod
    def random(cls, full=False):
        with torch.device(DEVICE):
            leaves = [torch.randn(B, T + 1, H), torch.randn(V, H) / 2, torch.randn(V)]
            ids = torch.randint(V, (B, T))
            logits = reference.logits(*leaves)[:, :-1] / 0.9
            logp = logits.log_softmax(-1).gather(2, ids[..., None])[..., 0].float()
            mask = torch.tensor([[1] * 5, [0, 1, 1, 0, 1], [1, 1, 1, 0, 0], [1, 1, 1, 1, 0]])
            drift = torch.tensor([[0.4], [0.5], [-0.3], [-0.1]]) + 0.25 * torch.randn(B, T)
            return cls(
                *(x.requires_grad_() for x in leaves),
                ids,
                torch.ones_like(mask) if full else mask,
                torch.tensor([1.3, -0.8, -0.6, 0.9]),
                logp - drift,
                logp + 0.4 * torch.randn(B, T),
            )

    def from_hidden(self, make, *, call=None, **options):
        """Loss, metrics and gradients."""
        if options.get("loss_type") == "dr_grpo":
            options.setdefault("max_completion_length", 8)
        module = make(**{"compiled": False, "temperature": 0.9} | options)
        call = {"ref_per_token_logps": self.ref, "old_per_token_logps": self.old} | (call or {})
        loss, metrics = module(
            self.hidden[:, :-1], self.weight, self.ids, self.mask, self.advantages, self.bias,
            **call,
        )  # fmt: skip
        assert isinstance(metrics, tuple)
        return loss, metrics, torch.autograd.grad(3 * loss, (self.hidden, self.weight, self.bias))

    def from_logits(self, function, **options):
        logits = self.hidden @ self.weight.T + self.bias
        given = {"old_logp": self.old, "ref_logp": self.ref, "completion_mask": self.mask}
        given |= {"completion_ids": self.ids, "advantages": self.advantages}
        loss, *rest = function(logits, **given | options)
        upstream = torch.linspace(-1, 3, loss.numel() + 1, device=DEVICE)[1:].view_as(loss)
        grads = torch.autograd.grad(loss, (self.hidden, self.weight, self.bias), upstream)
        if options.get("reduce"):
            (rest,) = rest
            assert isinstance(rest, list)
        return loss, rest, grads

    def ours(self, entry, **options):
        if entry == "hidden":
            return self.from_hidden(liger.LigerFusedLinearGRPOLoss, **as_module(options))
        return self.from_logits(liger.triton_grpo_loss, reduce=True, **options)

    def theirs(self, **options):
        """Liger's chunked loss, whose gradients come from autograd."""
        return self.from_hidden(original("LigerFusedLinearGRPOLoss"), **as_module(options))


def as_module(options):
    """`triton_grpo_loss`'s options and defaults, for the module."""
    names = {"eps_low": "epsilon_low", "eps_high": "epsilon_high"}
    options = {names.get(key, key): x for key, x in ({"eps_high": 0.4} | options).items()}
    call = {k: options.pop(k) for k in ("vllm_is_ratio", "num_items_in_batch") if k in options}
    if "old_logp" in options:
        call["old_per_token_logps"] = options.pop("old_logp")
    return options | {"call": call}


def assert_same(ours, theirs):
    for mine, other in zip([ours[0], *ours[1]], [theirs[0], *theirs[1]], strict=True):
        assert (mine is None) == (other is None)
        if mine is not None:
            assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
            assert mine.requires_grad == (mine is ours[0])
            assert_values(mine, other)
    assert_grads(ours[2], theirs[2])


def variants(loss_type):
    """Every pair of KL form and correction shape, with the other options spread over them."""
    kls = [{"beta": 0.0}, {"beta": 0.3}, {"beta": 0.3, "use_bias_correction_kl": True}]
    shapes = [None, (B,), (B, 1), (B, T)]
    for i, (kl, shape) in enumerate(itertools.product(kls, shapes)):
        options = kl | (SHAPES if i % 2 else {})
        if shape:
            options["vllm_is_ratio"] = 0.6 + 0.8 * torch.rand(shape, device=DEVICE)
        if i % 3:
            options |= {"eps_low": 0.15, "eps_high": 1.2 if loss_type == "cispo" else 0.28}
            options["max_completion_length"] = 11
        if loss_type in CLIPPED and i % 5 in (0, 3):
            options["delta"] = 1.45
        if i in (2, 9):
            options["old_logp"] = None
        if i % 4 == i // 4:
            options["num_items_in_batch"] = 41 if i else torch.tensor(41)
        yield options


def data_for(loss_type, options):
    """Without the padding that Liger would let in."""
    data = Data.random(full=loss_type == "luspo")
    ratio = options.get("vllm_is_ratio")
    if loss_type == "vespo" and ratio is not None and ratio.shape == (B, T):
        ratio.masked_fill_(data.mask == 0, 1.0)
    return data


@pytest.mark.parametrize(
    "path",
    [
        "LigerFusedLinearGRPOLoss",
        "LigerFusedLinearGRPOLoss.forward",
        "triton_grpo_loss",
        "fused_selective_log_softmax",
    ],
)
def test_argument_order_and_defaults(path):
    name, _, method = path.partition(".")
    ours, theirs = (
        inspect.signature(getattr(x, method) if method else x).parameters.values()
        for x in (getattr(liger, name), original(name))
    )
    assert [(p.name, p.kind, p.default) for p in ours] == [
        (p.name, p.kind, p.default) for p in theirs
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "dr_grpo", "importance_sampling_level": "sequence", "delta": 1.45},
        {"loss_type": "dapo", "use_bias_correction_kl": True, "num_items_in_batch": 41},
        {"loss_type": "sapo", "use_ref_model": False},
        {"loss_type": "vespo"},
    ],
)
def test_the_autograd_function_takes_ligers_positional_arguments(options):
    data, theirs = Data.random(), original("LigerFusedLinearGRPOFunction")
    parameters = list(inspect.signature(theirs.forward).parameters.values())[1:]  # less `ctx`
    ours = inspect.signature(liger.liger_fused_linear_grpo).parameters.values()
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in parameters]
    options = options | SHAPES | {"beta": 0.3, "epsilon_low": 0.15, "epsilon_high": 0.28}
    options |= {"max_completion_length": 11, "temperature": 0.9, "compiled": False}
    options |= {"ref_per_token_logps": data.ref, "old_per_token_logps": data.old}
    options |= {"bias": data.bias, "vllm_is_ratio": 0.6 + torch.rand(B, 1, device=DEVICE)}
    rest, results = [options.get(p.name, p.default) for p in parameters[5:]], []
    for function in (liger.LigerFusedLinearGRPOFunction, theirs):
        loss, metrics = function.apply(
            data.hidden[:, :-1], data.weight, data.ids, data.mask, data.advantages, *rest
        )
        grads = torch.autograd.grad(3 * loss, (data.hidden, data.weight, data.bias))
        results.append((loss, metrics, grads))
    assert_same(*results)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("loss_type", "level"), LOSSES)
def test_the_module_over_the_grid(loss_type, level):
    for options in variants(loss_type):
        data = data_for(loss_type, options)
        options |= {"loss_type": loss_type, "importance_sampling_level": level}
        assert_same(data.ours("hidden", **options), data.theirs(**options))


@pytest.mark.parametrize(("loss_type", "level"), LOSSES)
def test_the_function_over_the_grid(loss_type, level):
    for options in variants(loss_type):
        data = data_for(loss_type, options)
        options |= {"loss_type": loss_type, "importance_sampling_level": level}
        options.setdefault("max_completion_length", 8)
        assert_same(data.ours("logits", **options), data.theirs(**options))


@pytest.mark.parametrize(("loss_type", "level"), LOSSES)
def test_the_function_against_ligers_kernels(loss_type, level, monkeypatch):
    """The interpreter is slow, so each loss takes a sample of the grid, and they cover it."""
    monkeypatch.setattr(backend, "choose", lambda *_: "triton")
    start = LOSSES.index((loss_type, level))
    for reduce, options in enumerate(list(variants(loss_type))[start % 6 :: 6]):
        data = data_for(loss_type, options)
        options |= {"loss_type": loss_type, "importance_sampling_level": level}
        options |= {"reduce": (reduce + start // 2) % 2 == 0, "inplace": start % 3 > 0}
        theirs = data.from_logits(original("triton_grpo_loss"), **options)
        assert_same(data.from_logits(liger.triton_grpo_loss, **options), theirs)


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize("options", [{}, {"loss_type": "dr_grpo", "reduce": True}])
def test_the_functions_defaults_without_a_mask(options):
    data, options = Data.random(), options | {"completion_mask": None}
    theirs = data.from_logits(original("triton_grpo_loss"), **options)
    assert_same(data.from_logits(liger.triton_grpo_loss, **options), theirs)


@pytest.mark.parametrize("entry", ["hidden", "logits"])
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("delta", [0.5, 0.95, 1.1])
def test_a_delta_below_the_upper_bound(entry, level, delta):
    data, options = Data.random(), {"delta": delta, "importance_sampling_level": level}
    options |= {"eps_high": 0.9, "beta": 0.3, "use_bias_correction_kl": True}
    assert_same(data.ours(entry, **options), data.theirs(**options))


@pytest.mark.parametrize("entry", ["hidden", "logits"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_luspo_is_a_sum_over_live_tokens_per_row(entry, level):
    data, options = Data.random(), {"importance_sampling_level": level}
    theirs = data.theirs(loss_type="dr_grpo", max_completion_length=1, **options)
    assert_same(data.ours(entry, loss_type="luspo", **options), theirs)


@pytest.mark.parametrize("entry", ["hidden", "logits"])
@pytest.mark.parametrize("shape", [(B,), (B, T)])
def test_vespo_floors_a_zero_weight_and_a_zero_rate(entry, shape):
    data, ratio = Data.random(), torch.ones(shape, device=DEVICE)
    ratio.view(-1)[0] = 0
    options = {"loss_type": "vespo", "vllm_is_ratio": ratio, "vespo_k_pos": 0.1}
    options["vespo_lambda_neg"] = 0.0
    assert_same(data.ours(entry, **options), data.theirs(**options))


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize("entry", ["hidden", "logits"])
@pytest.mark.parametrize(("loss_type", "level"), [("luspo", "sequence"), ("vespo", "token")])
def test_masked_positions_do_not_matter(entry, loss_type, level):
    data, ratio = Data.random(), 0.8 + torch.rand(B, T, device=DEVICE) / 2
    data.mask[2] = 0
    options = {"loss_type": loss_type, "importance_sampling_level": level}
    options |= {"vllm_is_ratio": ratio, "use_bias_correction_kl": True}
    clean = data.ours(entry, **options)
    for tensor, dirt in (
        (data.old, torch.nan),
        (data.ref, torch.inf),
        (ratio, 0),
        (data.ids, -100),
    ):
        tensor.masked_fill_(data.mask == 0, dirt)
    data.advantages[2] = torch.nan
    torch.testing.assert_close(data.ours(entry, **options), clean, rtol=0, atol=0)


@pytest.mark.parametrize("entry", ["hidden", "logits"])
@pytest.mark.parametrize("loss_type", CLIPPED + TOKEN_ONLY)
def test_no_live_token_gives_zeros(entry, loss_type):
    data = Data.random()
    data.mask.zero_()
    loss, metrics, grads = data.ours(entry, loss_type=loss_type)
    assert not any(x.any() for x in (loss, *metrics, *grads))


@pytest.mark.parametrize("entry", ["hidden", "logits"])
@pytest.mark.parametrize("loss_type", ["dapo", "cispo", "vespo"])
def test_num_items_in_batch(entry, loss_type):
    data = Data.random()
    loss, metrics, grads = plain = data.ours(entry, loss_type=loss_type)
    counted = data.ours(entry, loss_type=loss_type, num_items_in_batch=data.mask.sum())
    torch.testing.assert_close(counted, plain, rtol=0, atol=0)
    doubled = data.ours(entry, loss_type=loss_type, num_items_in_batch=2 * int(data.mask.sum()))
    assert_same(doubled, (loss / 2, metrics, [grad / 2 for grad in grads]))


@pytest.mark.parametrize("beta", [0.0, 0.3])
@pytest.mark.parametrize("source", ["hidden states", "no bias", "unused"])
def test_the_reference(source, beta):
    data, other = Data.random(), Data.random()
    call = {"ref_input": other.hidden[:, 1:], "ref_weight": other.weight}
    call |= {"ref_per_token_logps": None, "ref_bias": None if source == "no bias" else other.bias}
    options = {"beta": beta, "use_ref_model": source != "unused", "chunk_size": 2, "call": call}
    theirs = data.from_hidden(original("LigerFusedLinearGRPOLoss"), **options)
    ours = data.from_hidden(liger.LigerFusedLinearGRPOLoss, **options)
    assert_same(ours, theirs)


def test_given_log_probabilities_win_over_hidden_states():
    data, make = Data.random(), liger.LigerFusedLinearGRPOLoss
    with pytest.warns(UserWarning, match="ref_input is not used"):
        both = data.from_hidden(make, call={"ref_input": data.hidden[:, 1:]})
    assert_same(both, data.from_hidden(make))


def test_the_module_reads_its_attributes_at_each_call():
    def changed(**options):
        module = liger.LigerFusedLinearGRPOLoss(**options)
        module.beta, module.loss_type = 0.5, "sapo"
        return module

    data = Data.random()
    assert_same(data.from_hidden(changed), data.theirs(beta=0.5, loss_type="sapo"))


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_logits_and_inplace(dtype, inplace):
    data = Data.random()
    logits = (data.hidden @ data.weight.T).detach().to(dtype).requires_grad_()
    twin, before = reference.wide(logits), logits.detach().clone()
    rest = (data.old, data.ref, data.ids, data.advantages, data.mask)
    ours = liger.triton_grpo_loss(logits, *rest, inplace=inplace)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "choose", lambda *_: "torch")
        exact = liger.triton_grpo_loss(twin, *rest, inplace=False)[0]
    assert ours.dtype == torch.float32
    assert_values(ours, exact)
    assert torch.equal(logits, before)
    (grad,) = torch.autograd.grad(ours.sum(), logits, retain_graph=True)
    assert_grad(grad, torch.autograd.grad(exact.sum(), twin)[0])
    assert torch.equal(logits, grad if inplace else before)
    if inplace:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(ours.sum(), logits)
    else:
        assert torch.equal(torch.autograd.grad(ours.sum(), logits)[0], grad)


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.int32, torch.bfloat16], ids=str)
def test_selective_log_softmax(mask_dtype):
    with torch.device(DEVICE):
        logits, ids = torch.randn(2, 4, 4500).requires_grad_(), torch.randint(4500, (2, 9)).int()
        mask = None if mask_dtype is None else (torch.rand(7, 2) < 0.6).T
    theirs = original("fused_selective_log_softmax")(logits, ids, mask=mask)
    mask = None if mask is None else mask.to(mask_dtype)
    for given in (logits, logits.transpose(0, 1).contiguous().transpose(0, 1)):
        ours = liger.fused_selective_log_softmax(given, ids, mask=mask)
        assert (ours.dtype, ours.requires_grad) == (torch.float32, False)
        assert_values(ours, theirs)


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize("fault", [V, -1, "mask"])
def test_a_wrong_value_at_a_live_position_raises(fault):
    data = Data.random()
    (data.mask if fault == "mask" else data.ids)[1, 2] = 2 if fault == "mask" else fault
    rule = r"mask must hold only 0 and 1" if fault == "mask" else r"_ids must lie in \[0, 37\)"
    for entry in ("hidden", "logits"):
        with pytest.raises(ValueError, match=rule + r".*\(1, 2\)"):
            data.ours(entry)
    with pytest.raises(ValueError, match=rule):
        liger.fused_selective_log_softmax(data.hidden @ data.weight.T, data.ids, mask=data.mask)


@pytest.mark.parametrize("entry", ["hidden", "logits"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"loss_type": x, "delta": 2.0}, "delta") for x in TOKEN_ONLY),
        *(
            ({"loss_type": x, "importance_sampling_level": "sequence"}, "_level")
            for x in TOKEN_ONLY
        ),
        ({"loss_type": "ppo"}, "loss_type must be one of"),
        ({"importance_sampling_level": "row"}, "importance_sampling_level must be one of"),
        ({"delta": 0.0}, "delta must be above 0"),
        ({"eps_low": -0.1}, "eps(ilon)?_low must be at least 0"),
        ({"sapo_temperature_neg": 0.0}, "sapo_temperature_neg must be above 0"),
        ({"loss_type": "vespo", "vespo_k_neg": -1.0}, "vespo_k_neg"),
        ({"loss_type": "dr_grpo", "max_completion_length": 0}, "max_completion_length"),
        ({"temperature": 0.0}, "temperature must be above 0"),
        ({"beta": -1.0}, "beta must be at least 0"),
        ({"vllm_is_ratio": torch.ones(T)}, "vllm_is_ratio"),
        ({"num_items_in_batch": torch.ones(2)}, "num_items_in_batch must be one number"),
        ({"old_logp": torch.ones(B, 1)}, "old_(logp|per_token_logps) "),
    ],
)
def test_a_wrong_option_is_named(entry, options, message):
    with pytest.raises(ValueError, match=message):
        Data.random().ours(entry, **options)


def test_a_wrong_call_is_named():
    data, make = Data.random(), liger.LigerFusedLinearGRPOLoss
    with pytest.raises(ValueError, match="needs ref_per_token_logps, or ref_input and ref_weight"):
        data.from_hidden(make, beta=0.0, call={"ref_per_token_logps": None})
    call = {"ref_per_token_logps": None, "ref_input": data.hidden, "ref_weight": data.weight}
    with pytest.raises(ValueError, match=r"selected_token_ids must .* each row of ref_input"):
        data.from_hidden(make, call=call)
    with pytest.raises(ValueError, match="needs max_completion_length"):
        data.from_hidden(make, loss_type="dr_grpo", max_completion_length=None)
    with pytest.raises(ValueError, match="chunk_size"):
        make(chunk_size=0)
    with pytest.raises(TypeError, match="compiled"):
        make(compiled="yes")
    with pytest.raises(ValueError, match="ref_logp is needed unless beta is 0"):
        data.ours("logits", ref_logp=None)
    with pytest.raises(ValueError, match="completion_ids must have the shape"):
        data.ours("logits", completion_ids=data.ids[:, 1:])
    data.advantages = data.advantages[:, None].expand(B, T)
    for entry in ("hidden", "logits"):
        with pytest.raises(ValueError, match="advantages must have the shape"):
            data.ours(entry)


@pytest.mark.compile
@pytest.mark.parametrize("entry", ["hidden", "logits"])
def test_under_torch_compile(entry):
    data, name = Data.random(), {"hidden": "LigerFusedLinearGRPOLoss", "logits": "triton_grpo_loss"}
    function = getattr(liger, name[entry])
    if entry == "hidden":
        ours = data.from_hidden(
            lambda **options: torch.compile(function(**options), backend="eager"), epsilon_high=0.4
        )
    else:
        ours = data.from_logits(torch.compile(function, backend="eager"), reduce=True)
    assert_same(ours, data.ours(entry))


COMPILE = """
import torch
from policyhead._backends.triton import score_positions
from tests.support.compile_kernels import compile_instead_of_launching

kernels = compile_instead_of_launching("sm_90")
for rows, length in (2, 16), (1, 1), (3, 49):
    ids = torch.zeros(rows, length + 1, dtype=torch.int64)[:, 1:]
    score_positions(torch.empty(rows, length + 1, 1024, dtype=torch.bfloat16), ids, ids == 0, 1.0)
print(len({kernel.hash for kernel in kernels}), "ld.global.v4" in kernels[0].asm["ptx"])
"""


@pytest.mark.slow
@pytest.mark.compile
def test_the_kernel_compiles_once_for_all_lengths_with_wide_loads():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE],
        cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True, check=False,
    )  # fmt: skip
    assert done.stdout.split() == ["1", "True"], done.stderr[-3000:]


def rank_main(rank, store):
    torch.manual_seed(rank)
    data = Data.random()
    data.mask[: 3 * rank] = 0
    alone = data.theirs(num_items_in_batch=(15 + 4) / 2), data.theirs(num_items_in_batch=30)
    ranks.join(rank, store)
    for entry in ("hidden", "logits"):
        assert_same(data.ours(entry), alone[0])
        assert_same(data.ours(entry, num_items_in_batch=60), alone[1])
    ranks.leave()


@pytest.mark.slow
@pytest.mark.distributed
def test_two_ranks_share_the_token_count(tmp_path):
    pytest.importorskip("liger_kernel")  # here, since a skip inside a rank would be a failure
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)
