"""Small inputs that have broken other libraries' losses, with answers worked in float64."""

import functools

import pytest
import torch

import policyhead as ph
from policyhead import objectives as o
from tests.support.helpers import Place, assert_values

MASK = torch.tensor([[1, 0, 0, 0], [1, 1, 1, 0]])
SIGNS = torch.tensor([1.0, -1.0])


def run(objective, mask, advantages, logp=None, weights=None, place=None, **fields):
    """The output, and d loss / d logp. With a `place`, logp comes from a head of two tokens."""
    mask = torch.as_tensor(mask)
    logp = (-torch.ones(mask.shape) if logp is None else torch.as_tensor(logp)).requires_grad_()
    weights = ph.loss_weights(mask, "token_mean") if weights is None else weights
    fields |= {"targets": mask, "mask": mask, "advantages": advantages, "weights": weights}
    device = place and place.device
    batch = ph.Batch(**{name: torch.as_tensor(x, device=device) for name, x in fields.items()})
    if place is None:
        out = ph.policy_loss(logp, batch, objective)
    else:
        hidden = (logp - (-logp.expm1()).log()).to(device)[..., None]
        weight = place.tensor([[0.0], [1.0]])
        out = ph.linear_policy_loss(hidden, weight, batch, objective, compute=place.compute())
    return out, torch.autograd.grad(out.loss, logp)[0]


@pytest.fixture(params=[None, "torch", "triton"])
def route(request, one_row_chunks):
    """`run` from given log-probabilities, and in the single pass on each backend."""
    if request.param == "triton":
        pytest.importorskip("triton")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return functools.partial(run, place=request.param and Place(request.param, device))


def check(result, loss, grad=None):
    assert_values(result[0].loss, loss, 2e-6)
    if grad is not None:
        assert_values(result[1], grad, 2e-6)


@pytest.mark.parametrize("copies", [1, 2, 4])
def test_micro_batches_share_the_count_of_their_step(copies):
    masks, signs = list(MASK.split(1)) * copies, list(SIGNS.split(1)) * copies
    weights = ph.loss_weights(masks, "token_mean")
    results = [
        run(o.dapo(), m, a, weights=w) for m, a, w in zip(masks, signs, weights, strict=True)
    ]
    assert_values(sum(out.loss for out, _ in results), 0.5)
    grads = torch.cat([grad for _, grad in results[:2]]) * copies
    assert_values(grads, [[-0.25, 0, 0, 0], [0.25, 0.25, 0.25, 0]])


@pytest.mark.parametrize("preset", [o.dapo, o.cispo, o.vespo])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_each_optimizer_step_of_a_generation_batch_has_its_own_count(preset, micro_batches):
    for mask, signs in zip(MASK.repeat(2, 1).chunk(2), SIGNS.repeat(2).chunk(2), strict=True):
        masks = mask.chunk(micro_batches)
        parts = zip(
            masks, signs.chunk(micro_batches), ph.loss_weights(masks, preset().reduction),
            strict=True,
        )  # fmt: skip
        outs, grads = zip(*(run(preset(), m, a, weights=w) for m, a, w in parts), strict=True)
        # The last two are -A * logp, where the first is -A * ratio.
        assert_values(sum(out.loss for out in outs), 0.5 if preset is o.dapo else -0.5)
        assert_values(torch.cat(grads), [[-0.25, 0, 0, 0], [0.25, 0.25, 0.25, 0]])


@pytest.mark.parametrize("preset", [o.grpo, o.sapo, o.dr_grpo, o.luspo])
def test_four_sequences_split_one_and_three(preset):
    mask, signs = (torch.arange(3) < torch.tensor([1, 3, 2, 3])[:, None]).long(), SIGNS.repeat(2)
    options = {"max_length": 8} if preset is o.dr_grpo else {}
    weights = ph.loss_weights(mask.split([1, 3]), preset().reduction, **options)
    parts = zip(mask.split([1, 3]), signs.split([1, 3]), weights, strict=True)
    grad = torch.cat([run(preset(), m, a, weights=w)[1] for m, a, w in parts])
    divisor = {o.dr_grpo: 8, o.luspo: 1}.get(preset, mask.sum(1, keepdim=True))
    assert_values(grad, -signs[:, None] * mask / (4 * divisor), 2e-6)


@pytest.mark.parametrize(("padding", "copies"), [(0, 1), (12, 1), (0, 2)])
def test_dr_grpo_ignores_padding_and_batch_size(route, padding, copies):
    mask = torch.nn.functional.pad(MASK, (0, padding)).repeat(copies, 1)
    weights = ph.loss_weights(mask, "fixed_length", max_length=8)
    check(route(o.dr_grpo(), mask, SIGNS.repeat(copies), weights=weights), 0.125)


def test_prompt_mean_is_not_token_mean():
    mask = (torch.arange(3) < torch.tensor([1, 3, 1, 1])[:, None]).long()
    weights = ph.loss_weights(mask, "prompt_mean", prompt_ids=torch.tensor([0, 0, 1, 1]))
    check(run(o.dapo(), mask, SIGNS.repeat(2), weights=weights), 0.25)
    check(run(o.dapo(), mask, SIGNS.repeat(2)), 1 / 3)


def test_the_callers_own_weights(route):
    check(route(o.dapo(), [[1, 1]], [1.0], policy_weights=[[0.5, 0.01]]), -0.255, [[-0.25, -0.005]])


@pytest.mark.parametrize(
    ("ratio", "loss", "grad"),
    [("token", 0.285546, [0.610701, -0.204683]), ("sequence", 0.258300, [0.445211, -0.195211])],
)
def test_bias_corrected_kl(route, ratio, loss, grad):
    objective = o.with_kl(o.gspo(), 1.0, ratio=ratio)
    fields = {"logp": [[-1.0, -2.0]], "old_logp": [[-1.2, -1.8]], "ref_logp": [[-2.0, -1.5]]}
    check(route(objective, [[1, 1]], [0.0], **fields), loss, [grad])


def test_ratio_weighted_k1():
    objective = o.with_kl(o.dapo(), 1.0, estimator="k1", ratio="token")
    fields = {"logp": [[-1.0]], "old_logp": [[-1.5]], "ref_logp": [[-3.0]]}
    check(run(objective, [[1]], [0.0], **fields), 2 * 1.648721, [[3 * 1.648721]])


@pytest.mark.parametrize(("level", "weight"), [("sequence", 0.049787), ("geometric", 0.997004)])
def test_a_long_rollouts_sampler_weight(level, weight):
    logp = torch.full((1, 1000), -1.0, dtype=torch.float64)
    objective = o.with_sampler_correction(o.dapo(), level=level)
    check(run(objective, logp.long().abs(), [1.0], logp, sampler_logp=logp + 0.003), -weight)


def test_a_log_ratio_of_100(route):
    for junk in (-101.0, torch.nan, torch.inf, -torch.inf):
        masked = route(o.grpo(), [[1, 1, 0]], [1.0], old_logp=[[-1.0, -1.0, junk]])
        check(masked, -1, [[-0.5, -0.5, 0]])
    for objective, advantage, loss in [
        (o.grpo(), 1.0, -1.2),
        (o.grpo(), 0.0, 0),
        (o.grpo(dual_clip=3), -1.0, 3),
        (o.gspo(), 1.0, -1.0004),
        (o.gmpo(), 1.0, -1.491825),
        (o.sapo(), 1.0, -4),
        (o.dppo(), 1.0, 0),
        (o.vespo(), 1.0, 0),
    ]:
        check(route(objective, [[1, 1]], [advantage], old_logp=[[-101.0] * 2]), loss, [[0, 0]])


def test_a_dropped_token_cannot_overflow_into_the_gradient(route):
    fields = {"old_logp": [[-101.0, -1.0]], "policy_weights": [[0.0, 1.0]]}
    check(route(o.grpo(), [[1, 1]], [-9.0], **fields), 4.5, [[0, 4.5]])


def test_a_huge_kl():
    def kl(coef, **clamps):
        return run(o.with_kl(o.dapo(), coef, **clamps), [[1]], [0.0], [[-101.0]], ref_logp=[[-1.0]])

    out, grad = kl(1.0, max_gap=20)
    assert out.loss.item() == pytest.approx(4.851652e8)
    assert grad == 0
    check(kl(1.0, max_value=10), 10, [[0]])
    check(kl(0.0), 0, [[0]])


def test_k3_in_fp16_and_near_zero():
    objective, half = o.with_kl(o.dapo(), 1.0), torch.tensor([[-13.0]], dtype=torch.float16)
    out, _ = run(objective, [[1]], [0.0], half, ref_logp=half + 12)
    assert out.loss.item() == pytest.approx(162_741.79)
    out, _ = run(objective, [[1]], [0.0], [[-1e-4]], ref_logp=[[0.0]])
    assert out.loss.item() == pytest.approx(5e-9, rel=1e-4, abs=0)


def test_advantages_are_per_sequence_when_b_equals_t(route):
    check(route(o.dapo(), [[1, 1], [1, 1]], [1.0, 3.0]), -2, [[-0.25, -0.25], [-0.75, -0.75]])


@pytest.mark.parametrize("objective", [o.dapo(), o.gspo(), o.gmpo(), o.sapo(), o.cispo()])
def test_a_live_nan_reaches_the_gradient_where_guards_can_see_it(objective):
    _, grad = run(objective, [[1, 1]], [1.0], [[torch.nan, -1.0]], old_logp=[[-1.0, -1.0]])
    assert grad[0, 0].isnan()


def run_with(route, name, values, **fields):
    return route(o.dapo(), MASK, **{"advantages": SIGNS, name: values} | fields)


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf, 1e39])
@pytest.mark.parametrize(
    "name", ["weights", "advantages", "policy_weights", "old_logp", "ref_logp", "sampler_logp"]
)
def test_a_number_that_is_not_finite_raises_only_where_it_is_live(route, name, junk):
    usual = {"weights": 0.25, "advantages": SIGNS[:, None], "policy_weights": 1}.get(name, -1)
    values = (usual * MASK).double().masked_fill(MASK == 0, junk)
    expected = 0.5, [[-0.25, 0, 0, 0], [0.25, 0.25, 0.25, 0]]
    check(run_with(route, name, values), *expected)
    values[1, 2] = junk
    if name == "sampler_logp" and values[1, 2].isnan():
        check(run_with(route, name, values), *expected)
    else:
        with pytest.raises(ValueError, match=rf"^{name} must be finite in float32.*\(1, 2\)"):
            run_with(route, name, values)


@pytest.mark.parametrize("name", ["advantages", "policy_weights"])
def test_so_does_one_for_a_whole_sequence(route, name):
    values, seq_ids = torch.tensor([1, 1e39, 1], dtype=torch.float64), [[0] * 4, [2, 2, 2, 1]]
    fields = {"advantages": torch.ones(3), name: values, "seq_ids": seq_ids}
    check(route(o.dapo(), MASK, **fields), -1, -MASK / 4)
    with pytest.raises(ValueError, match=rf"^{name} must be finite.*1e\+39 at position \(1, 3\)"):
        route(o.dapo(), torch.ones_like(MASK), **fields)
    with pytest.raises(ValueError, match=rf"^{name} must be finite.*\(1, 0\)"):
        run_with(route, name, values[:2])


def test_large_advantages_that_are_finite_train(route):
    check(route(o.dapo(), [[1]], [-9999.0], weights=[[1e-4]]), 0.9999, [[0.9999]])
    huge = torch.tensor([[1e39]], dtype=torch.float64)
    assert run(o.dapo(), [[1]], huge, -torch.ones_like(huge))[1] == -huge


def test_flattened_per_token_advantages_are_not_read_as_per_sequence():
    with pytest.raises(ValueError, match="advantages has 6 entries for 2 sequences"):
        run(o.dapo(), [[1] * 6], [1.0, 1, 1, -1, -1, -1], seq_ids=[[0, 0, 0, 1, 1, 1]])
    with pytest.raises(ValueError, match="advantages has 4 entries for 3 sequences"):
        run(o.dapo(), [[1] * 4], [1.0, 1, -1, 2], seq_ids=[[0, 0, 1, 2]])


def test_as_many_sequences_as_positions_are_not_taken_for_that():
    check(run(o.dapo(), [[1, 0, 0]], [2.0, 5, 7], seq_ids=[[0, 1, 2]]), -2, [[-2, 0, 0]])


@pytest.mark.parametrize(
    ("objective", "advantage"),
    [(o.reinforce(), 0), (o.vespo(), 0), (o.dapo(), 0), (o.cispo(), -1), (o.dppo(), 1)],
    ids=["reinforce", "vespo", "dapo", "cispo", "dppo"],
)
def test_a_banned_token_whose_term_has_no_weight_adds_nothing(objective, advantage):
    fields = {"logp": [[-torch.inf], [-1.0]], "old_logp": [[-1.0], [-1.0]]}
    out, grad = run(objective, [[1], [1]], [advantage, 1.0], **fields)
    assert abs(out.loss) == 0.5
    assert_values(grad, [[0], [-0.5]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["old_logp", "ref_logp", "sampler_logp"])
def test_a_servers_mark_for_an_unknown_logp_raises_only_where_it_is_live(place, name, dtype):
    values = torch.where(MASK == 1, -1.0, -9999.0).to(dtype)
    assert_values(run(o.dapo(), MASK, SIGNS, place=place, **{name: values})[0].loss, 0.5)
    values[1, 2] = -9999
    for where in None, place:
        with pytest.raises(ValueError, match=rf"{name} must not be a server's.*position \(1, 2\)"):
            run(o.dapo(), MASK, SIGNS, place=where, **{name: values})


def test_policy_loss_passes_a_router_loss_on():
    router = torch.tensor(0.3, requires_grad=True)
    batch = ph.Batch(targets=MASK, mask=MASK, advantages=SIGNS, weights=MASK / 4)
    out = ph.policy_loss(ph.LogProbs(-torch.ones(2, 4), aux_loss=router), batch, o.dapo())
    assert out.aux_loss is router
    assert_values(out.loss, 0.5)
