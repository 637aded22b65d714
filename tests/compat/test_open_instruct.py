"""`compat.open_instruct` against its formulas in float64."""

import enum
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from policyhead._head import plan
from policyhead.compat import open_instruct as oi
from tests.support import models, ranks, reference
from tests.support.helpers import assert_grad, assert_grads, assert_values

DEVICE, PAD = models.DEVICE, 5


def config(**fields):
    defaults = {"loss_fn": "dapo", "clip_lower": 0.2, "clip_higher": 0.272, "kl_estimator": 2}
    return SimpleNamespace(**defaults | fields)


def exact_kls(x, r):
    return [x, x**2 / 2, torch.exp(-x) + x - 1, r * x]


def exact_losses(p, old, advantages, ref, settings, weights):
    r, high = torch.exp(p - old), 1 + settings.clip_higher
    if settings.loss_fn == "dapo":
        first, second = -advantages * r, -advantages * r.clamp(1 - settings.clip_lower, high)
    else:
        first = second = -advantages * r.detach().clamp(max=high) * p
    if weights is not None:
        first, second = first * weights, second * weights
    kl = 0 * p if ref is None else exact_kls((p - ref).clamp(-40, 40), r)[settings.kl_estimator]
    return first, second, torch.maximum(first, second), kl


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("estimator", [None, 0, 1, 2, 3])
@pytest.mark.parametrize("loss_fn", oi.GRPOLossType)
def test_compute_grpo_loss(loss_fn, estimator, weighted):
    with torch.device(DEVICE):
        p = (-3 * torch.rand(3, 20)).requires_grad_()
        old, ref = (p.detach() + 0.4 * torch.randn(3, 20) for _ in range(2))
        advantages = torch.randn(3, 20 if weighted else 1)
        weights = (3 * torch.rand(3, 20) - 0.5).clamp(0, 2) if weighted else None
    ref, twin = None if estimator is None else ref, reference.wide(p)
    settings = config(loss_fn=loss_fn, kl_estimator=estimator)
    ours = oi.compute_grpo_loss(p, (p - old).exp(), advantages, ref, settings, weights)
    exact = exact_losses(twin, old, advantages, ref, settings, weights)
    for mine, truth in zip(ours, exact, strict=True):
        assert_values(mine, truth)
        if truth.any():
            upstream = torch.randn_like(p)
            assert_grads(
                torch.autograd.grad(mine, p, upstream, retain_graph=True),
                torch.autograd.grad(truth, twin, upstream.double(), retain_graph=True),
            )


@pytest.mark.parametrize("estimator", range(4))
def test_the_gap_is_clamped_at_40(estimator):
    p, ones = torch.tensor([-100.0, -1.0], requires_grad=True), torch.ones(2)
    kl = oi.compute_grpo_loss(p, ones, ones, p.detach().flip(0), config(kl_estimator=estimator))[3]
    assert_values(kl, exact_kls(torch.tensor([-40.0, 40.0]).double(), 1)[estimator])
    assert not torch.autograd.grad(kl.sum(), p)[0].any()


def test_estimate_kl():
    x, r = torch.randn(2, 5, requires_grad=True), torch.rand(2, 5, requires_grad=True)
    twins = [reference.wide(x), reference.wide(r)]
    ours, exact = oi.estimate_kl(x, r), torch.stack(exact_kls(*twins))
    assert_values(ours, exact)
    upstream = torch.randn(4, 2, 5)
    assert_grads(
        torch.autograd.grad(ours, (x, r), upstream),
        torch.autograd.grad(exact, twins, upstream.double()),
    )
    assert_values(1e9 * oi.estimate_kl(torch.tensor(1e-4), torch.tensor(1.0))[2], 5.0, 1e-3)


def test_the_loss_type_is_a_string_and_may_be_another_librarys():
    assert [f"{kind}" for kind in oi.GRPOLossType] == ["dapo", "cispo"]
    p, ones = torch.tensor([-2.0]), torch.ones(1)
    for kind in ("cispo", oi.GRPOLossType("cispo"), enum.Enum("Theirs", {"cispo": "cispo"}).cispo):
        assert_values(oi.compute_grpo_loss(p, ones, ones, None, config(loss_fn=kind))[2], [2.0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": config(loss_fn="ppo")}, "config.loss_fn"),
        ({"config": config(kl_estimator=4)}, "config.kl_estimator"),
        ({"config": config(clip_lower=-0.2)}, "config.clip_lower"),
        ({"advantages": torch.ones(2)}, "advantages"),
        ({"tis_weights": torch.ones(2, 3)}, "tis_weights"),
        ({"ratio": torch.ones(2, 1)}, "ratio"),
        ({"ref_logprobs": torch.ones(2)}, "ref_logprobs"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    names = ("new_logprobs", "ratio", "advantages", "ref_logprobs")
    arguments = dict.fromkeys(names, torch.ones(2, 2)) | {"config": config()}
    with pytest.raises(ValueError, match=message):
        oi.compute_grpo_loss(**arguments | change)


class Plain(torch.nn.Module):
    """Not from Hugging Face. Its logits depend on all three inputs."""

    def __init__(self, boxed):
        super().__init__()
        self.table, self.boxed, self.rows = torch.nn.Embedding(99, models.VOCAB), boxed, []

    def forward(self, input_ids, attention_mask, position_ids):
        self.rows.append(len(input_ids))
        logits = self.table(input_ids) + self.table(position_ids) * attention_mask[..., None]
        return SimpleNamespace(logits=logits) if self.boxed else logits


def build(kind):
    if kind in ("tensor", "boxed"):
        return Plain(kind == "boxed").to(DEVICE)
    pytest.importorskip("transformers")
    if kind == "lora":
        pytest.importorskip("peft")
        return models.with_lora(models.build())
    return models.build(kind)


def samples(*shapes):
    """Each ends in padding. As in a packed batch, a response mask may hold numbers above 1."""
    with torch.device(DEVICE):
        ids = [torch.randint(models.VOCAB, shape) for shape in shapes]
        for each in ids:
            each[0, -2:] = PAD
        return SimpleNamespace(
            query_responses=ids,
            attention_masks=[(torch.arange(t) < t - 1).long().expand(b, t) for b, t in shapes],
            position_ids=[(torch.arange(t) * 2).expand(b, t) for b, t in shapes],
            response_masks=[torch.randint(3, shape) for shape in shapes],
        )


def exact_scores(model, ids, attention_mask, position_ids):
    output = model(input_ids=ids, attention_mask=attention_mask, position_ids=position_ids)
    log_p = (getattr(output, "logits", output).double()[:, :-1] / 0.7).log_softmax(-1)
    labels = torch.where(ids == PAD, 0, ids)[:, 1:, None]
    return log_p.gather(2, labels)[..., 0], -(log_p.exp() * log_p).sum(-1)


def assert_same_gradient(model, ours, exact):
    trained = [p for p in model.parameters() if p.requires_grad]
    upstream = torch.randn_like(exact)
    mine, truth = (
        torch.cat([g.flatten() for g in torch.autograd.grad((x * upstream).sum(), trained)])
        for x in (ours, exact)
    )
    assert_grad(mine, truth.double())


def check_forward(model):
    data = samples((2, 9))
    inputs = (data.query_responses[0], data.attention_masks[0], data.position_ids[0])
    before, exact = inputs[0].clone(), exact_scores(model, *inputs)
    logp, entropy = oi.forward_for_logprobs(model, *inputs, PAD, 0.7, return_entropy=True)
    assert_values(logp, exact[0])
    assert_values(entropy, exact[1])
    assert not entropy.requires_grad
    assert_same_gradient(model, logp, exact[0])
    assert oi.forward_for_logprobs(model, *inputs, PAD, 0.7)[1] is None
    assert torch.equal(inputs[0], before)


@pytest.mark.filterwarnings("error:using the model's full logits")
@pytest.mark.parametrize("kind", ["tensor", "boxed", "llama", "gemma2", "lora"])
def test_forward_for_logprobs(kind):
    check_forward(build(kind))


def test_a_refused_model_gives_its_logits_and_one_warning():
    pytest.importorskip("peft")
    model = models.with_lora(models.build(), target_modules=["lm_head"], use_dora=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_forward(model)
    ours = [str(w.message) for w in caught if "full logits" in str(w.message)]
    assert len(ours) == 1
    assert "adapter" in ours[0]


@pytest.mark.parametrize("use_grad", [False, True])
@pytest.mark.parametrize(
    ("batch_size", "rows"), [(None, [2, 2, 1, 2, 2]), (2, [4, 1, 2, 2]), (9, [2, 2, 1, 2, 2])]
)
@pytest.mark.parametrize("kind", ["tensor", "qwen2"])
def test_compute_logprobs(kind, batch_size, rows, use_grad):
    model, data = build(kind), samples((2, 8), (2, 8), (1, 8), (2, 6), (2, 6))
    data.response_masks[2].zero_()
    with torch.set_grad_enabled(not use_grad):  # the argument decides, not the caller's mode
        ours = oi.compute_logprobs(model, data, PAD, 0.7, use_grad, batch_size)
    if kind == "tensor":
        assert model.rows == rows
    exact = [
        torch.where(mask[:, 1:] > 0, exact_scores(model, *inputs)[0], 1.0)
        for *inputs, mask in zip(*vars(data).values(), strict=True)
    ]
    for mine, truth in zip(ours, exact, strict=True):
        assert mine.requires_grad == use_grad
        assert_values(mine, truth)
    if use_grad:
        joined = (torch.cat([x.flatten() for x in each]) for each in (ours, exact))
        assert_same_gradient(model, *joined)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_a_hugging_face_model_builds_no_logits(monkeypatch):
    pytest.importorskip("transformers")
    limits = plan.Limits(1 << 20, 1 << 18, 16, 4, 128, 0, 0)  # so that these count as many
    monkeypatch.setattr(plan, "limits_for", lambda device: limits)
    model, data = models.build(vocab_size=4000), samples((8, 32))
    inputs = (data.query_responses[0], data.attention_masks[0], data.position_ids[0])
    with Largest() as ours:
        oi.forward_for_logprobs(model, *inputs, PAD, 0.7, True)[0].sum().backward()
        oi.compute_logprobs(model, data, PAD, 0.7)
    with Largest() as theirs:
        model(input_ids=inputs[0])
    assert theirs.elements == 8 * 32 * 4000
    assert ours.elements < theirs.elements / 2


def test_a_pad_token_may_lie_outside_the_vocabulary_and_no_other():
    model, ids = build("tensor"), torch.tensor([[1, 2, 90]], device=DEVICE)
    inputs = (ids, torch.ones_like(ids), torch.zeros_like(ids))
    assert oi.forward_for_logprobs(model, *inputs, 90, 1.0)[0].isfinite().all()
    with pytest.raises(ValueError, match=r"query_responses\[:, 1:\] must lie in \[0, 67\)"):
        oi.forward_for_logprobs(model, *inputs, PAD, 1.0)


def test_wrong_data_is_named():
    model, data = build("tensor"), samples((2, 8), (2, 8))
    assert oi.compute_logprobs(model, samples(), PAD, 1.0) == []
    with pytest.raises(ValueError, match="batch_size"):
        oi.compute_logprobs(model, data, PAD, 1.0, batch_size=0)
    with pytest.raises(ValueError, match="temperature"):
        oi.compute_logprobs(model, data, PAD, 0.0)
    data.response_masks[1] = data.response_masks[1][:, 1:]
    with pytest.raises(ValueError, match="response_masks must have the shape"):
        oi.compute_logprobs(model, data, PAD, 1.0)
    data.position_ids.pop()
    with pytest.raises(ValueError, match="equally long"):
        oi.compute_logprobs(model, data, PAD, 1.0)


def counted(*lengths):
    """Rows whose first `length` positions are response tokens."""
    return SimpleNamespace(response_masks=[torch.arange(9)[None] < n for n in lengths])


def test_calculate_token_counts():
    counts = oi.calculate_token_counts(2, counted(3, 5, 0, 1, 9), "cpu")
    assert counts == {0: 6, 2: 0, 4: 8}
    assert {type(count) for count in counts.values()} == {float}
    assert oi.calculate_token_counts(2, counted(), "cpu") == {}
    with pytest.raises(ValueError, match="accumulation_steps"):
        oi.calculate_token_counts(0, counted(3), "cpu")


def rank_main(rank, store):
    ranks.join(rank, store)
    data, alone = counted(*[(3, 5, 2), (9, 0, 4)][rank]), dist.new_subgroups(1)[0]
    assert oi.calculate_token_counts(2, data, "cpu") == {0: 14, 2: 4}
    assert oi.calculate_token_counts(2, data, "cpu", alone) == [{0: 6, 2: 1}, {0: 8, 2: 3}][rank]
    ranks.leave()


@pytest.mark.slow
@pytest.mark.distributed
def test_token_counts_span_the_ranks(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)
