"""verl's real worker gives the same update and logs with the plug-in, from fewer tokens."""

import copy
import math

import pytest
import torch
import torch.distributed as dist

from tests.support import chores, models
from tests.support import verl_runs as runs
from tests.support.marks import cases
from tests.support.ranks import LOOPBACK, on_both_ranks

pytest.importorskip("verl")
pytest.importorskip("peft")
pytestmark = [
    pytest.mark.filterwarnings("error:policyhead"),
    pytest.mark.xdist_group("pair"),  # so that only one worker imports verl's engines
    pytest.mark.slow,
]

ROWS = runs.rows()
GIVEN = sum(len(row.prompt + row.response) for row in ROWS)
SAVINGS = "policyhead/tokens_saved", "policyhead/backward_saved"


def distinct(rows):
    """The tokens of their tree. A row's last token is only a target."""
    sequences = [(*row.prompt, *row.response[:-1]) for row in rows]
    return len({ids[:end] for ids in sequences for end in range(1, len(ids) + 1)})


TREE, TRAINED = distinct(ROWS), distinct([row for row in ROWS if row.advantage])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return runs.save_model(tmp_path_factory.mktemp("model"))


def assert_near(ours, stock):
    assert (ours - stock).norm() <= 1e-4 * stock.norm()
    assert stock.any()


def compare(workers, loss, nested=True, rows=None, **settings):
    """One update of each. Returns the tokens that the plug-in ran, and those that it trained."""
    (stock, ours), mine = workers, rows or runs.own_rows()
    fields, drift = runs.off_policy(mine)
    old = runs.scores(stock, mine, nested)[0]
    fields["old_log_probs"] = [x + noise for x, noise in zip(old, drift, strict=True)]
    expected, expected_logs = runs.update(stock, mine, fields, loss, nested, **settings)
    with runs.counting(ours) as counts:
        change, logs = runs.update(ours, mine, fields, loss, nested, **settings)
    assert_near(change, expected)
    if SAVINGS[0] in logs:
        assert [logs.pop(x) for x in SAVINGS] == pytest.approx([1 - x / GIVEN for x in counts])
    assert logs == pytest.approx(expected_logs, rel=1e-4, abs=1e-6)
    return counts


def compare_scores(workers, nested=True, **settings):
    """Returns the tokens that the plug-in ran."""
    (stock, ours), mine = workers, runs.own_rows()
    *expected, _ = runs.scores(stock, mine, nested, **settings)
    with runs.counting(ours) as counts:
        *found, metrics = runs.scores(ours, mine, nested, **settings)
    for values, exact in zip(found, expected, strict=True):
        assert_near(torch.cat(values), torch.cat(exact))
    assert metrics[SAVINGS[0]] == [[pytest.approx(1 - counts[0] / GIVEN)]] * dist.get_world_size()
    return counts[0]


def both(path, **settings):
    return [runs.worker(path, shares, **settings) for shares in (False, True)]


@pytest.fixture(scope="module")
def one_rank():
    """This process, as a job of its own."""
    with pytest.MonkeyPatch.context() as patches, chores.skipped():
        patches.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            with runs.on_the_cpu():
                yield
        finally:
            dist.destroy_process_group()


@pytest.fixture(scope="module")
def shared_workers(one_rank, path):
    return both(path)


@pytest.fixture
def workers(shared_workers):
    modules = [made.engine.module for made in shared_workers]
    before = copy.deepcopy(modules[0].state_dict())
    yield shared_workers
    for module in modules:
        module.load_state_dict(before)


def check_set_up(path, nested, settings):
    workers, ranks = both(path, **settings), dist.get_world_size()

    def assert_shared(found, least):
        """Where the work is cut between two ranks, each runs the prompt."""
        assert least <= found <= least + (ranks - 1) * 2 * runs.PROMPT

    assert_shared(compare_scores(workers, nested), TREE)
    if settings.get("engine", {}).get("forward_only"):
        return
    # LoRA's first factor gets a gradient only once the second has left 0.
    for _ in range(2 if "lora_rank" in settings else 1):
        run, trained = compare(workers, runs.ppo_loss(), nested)
        assert_shared(run, TREE)
        assert_shared(trained, TRAINED)
    if "lora_rank" in settings:  # verl's reference is then the actor without its adapter
        assert_shared(compare_scores(workers, nested, no_lora_adapter=True), TREE)


FSDP1 = {"strategy": "fsdp"}
ONE_ROW = dict.fromkeys(["micro_batch_size_per_gpu", "infer_micro_batch_size_per_gpu"], 1)
OFFLOAD = {"param_offload": True, "optimizer_offload": True}
LORA = {"lora_rank": 2, "target_modules": ["v_proj"], "enable_activation_offload": True}
FUSED = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}
# Whether the batches are nested, and the worker's settings. It has a dynamic batch size and FSDP2.
SET_UPS = {
    "FSDP1, padded, a row at a time": (
        False,
        {"engine": FSDP1 | ONE_ROW | {"use_dynamic_bsz": False}, "use_remove_padding": False},
    ),
    "FSDP1, LoRA, offloaded": (True, LORA | {"engine": FSDP1 | OFFLOAD}),
    "FSDP2, LoRA, offloaded": (True, LORA | {"engine": OFFLOAD}),
    "a fused head, FSDP2's own offloading": (True, FUSED | {"engine": {"offload_policy": True}}),
    "a reference": (True, {"engine": FSDP1 | {"forward_only": True}}),
}


@cases(("nested", "settings"), SET_UPS)
@on_both_ranks
def test_a_set_up_on_two_ranks(path, nested, settings):
    with runs.on_the_cpu():
        check_set_up(path, nested, settings)


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
@on_both_ranks
def test_several_passes_on_two_ranks(path, strategy):
    with runs.on_the_cpu():
        stock = runs.worker(path, False, {"strategy": strategy})
        ours = runs.worker(path, True, {"strategy": strategy}, {"policyhead_max_tokens": 18})
        for loss in runs.ppo_loss("gspo", loss_agg_mode=BY_WIDTH), runs.ppo_loss("geo_mean"):
            assert TRAINED < compare([stock, ours], loss)[1] < GIVEN / 2


def test_fsdp1_on_one_rank(one_rank, path):
    check_set_up(path, *SET_UPS["FSDP1, padded, a row at a time"])


@pytest.mark.parametrize("in_the_backward", [False, True])
def test_a_retry_with_offloaded_activations(one_rank, path, in_the_backward, monkeypatch):
    workers = both(path, enable_activation_offload=True, enable_gradient_checkpointing=True)
    compare(workers, runs.ppo_loss())
    failures, own = [], torch.nn.functional.silu

    def silu(states, **options):
        """With checkpointing, it runs in both. The forward of the ties has no backward to come."""
        is_replay = torch._C._current_graph_task_id() >= 0
        is_offloading = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        calls.extend([None] * (is_replay if in_the_backward else is_offloading))
        if len(calls) == 2 and not failures:
            failures.append(None)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return own(states, **options)

    calls = []
    monkeypatch.setattr(torch.nn.functional, "silu", silu)
    (stock, ours), rows = workers, runs.own_rows()
    fields, _ = runs.off_policy(rows)
    fields["old_log_probs"] = runs.scores(stock, rows)[0]
    for _ in range(2):
        assert_near(*(runs.update(x, rows, fields, runs.ppo_loss())[0] for x in (ours, stock)))
    assert failures


def test_a_mini_batch_runs_each_token_once(workers):
    assert compare_scores(workers) == TREE
    assert compare(workers, runs.ppo_loss()) == [TREE, TRAINED]


def bypass(**settings):
    correction = {"loss_type": "reinforce", "rollout_is": "token", "rollout_rs": "seq_mean_k1"}
    correction |= {"rollout_rs_threshold": "0.9_1.1"} | settings
    return {"loss_mode": "bypass_mode", "policy_loss": {"rollout_correction": correction}}


BY_WIDTH, ENTROPY = "seq-mean-token-sum-norm", {"calculate_entropy": True}
WITHOUT_TIES, WITH_TIES = [TREE, TRAINED], [TREE, TREE]
# The actor's settings, the batch's, and the tokens that are run and trained.
LOSSES = {
    **{
        mode: ({"loss_mode": mode, "loss_agg_mode": reduction}, {}, WITHOUT_TIES)
        for mode, reduction in {
            "gspo": "seq-mean-token-mean",
            "sapo": BY_WIDTH,
            "cispo": "token-sum",
            "gpg": BY_WIDTH,
            "dppo_tv": "seq-mean-token-sum",
            "dppo_kl": "token-mean",
            "policyhead_vespo": BY_WIDTH,
        }.items()
    },
    "bypass_mode": (bypass(), {}, WITHOUT_TIES),
    "an entropy that is only logged": ({}, ENTROPY, WITHOUT_TIES),
    "an entropy bonus": ({"entropy_coeff": 0.1}, ENTROPY, WITH_TIES),
    "a KL": ({"use_kl_loss": True, "kl_loss_coef": 0.1}, {}, WITH_TIES),
    "dro": ({"loss_mode": "dro", "policy_loss": {"dro_beta": 0.5}}, {}, WITH_TIES),
}
# These depend on their micro-batch, so all is scored first. What got a gradient is then trained.
SCORED_FIRST = {
    "geo_mean": ({"loss_mode": "geo_mean", "entropy_coeff": 0.1}, ENTROPY),
    "policyhead_gmpo": ({"loss_mode": "policyhead_gmpo"}, {}),
    "clip_cov": ({"loss_mode": "clip_cov", "policy_loss": {"clip_cov_lb": 0.1}}, {}),
    "policyhead_kl_cov": ({"loss_mode": "policyhead_kl_cov"}, {}),
    "normalised weights": (bypass(rollout_is_batch_normalize=True), {}),
    "no global count": ({"loss_agg_mode": "seq-mean-token-mean"}, {"global_batch_size": None}),
    "outputs that are returned": ({}, {"return_model_output": True}),
}


@cases(("actor", "settings", "tokens"), LOSSES)
def test_a_loss_that_is_a_sum_over_rows(workers, actor, settings, tokens):
    assert compare(workers, runs.ppo_loss(**actor), **settings) == tokens


@cases(("actor", "settings"), SCORED_FIRST)
def test_a_loss_that_needs_its_micro_batches(workers, actor, settings):
    run, trained = compare(workers, runs.ppo_loss(**actor), **settings)
    assert run == TREE + trained
    assert trained == TREE if "entropy_coeff" in actor else trained < TREE


def test_a_users_loss_mode_under_one_of_verls_names(workers, monkeypatch):
    from verl.trainer.ppo import core_algos

    def centred(log_prob, advantages, response_mask, **_):
        return (-(advantages - advantages.mean()) * log_prob * response_mask).mean(), {}

    monkeypatch.setitem(core_algos.POLICY_LOSS_REGISTRY, "vanilla", centred)
    assert compare(workers, runs.ppo_loss()) == [2 * TREE, TREE]


def test_a_users_loss_function_may_read_the_prompts(workers):
    def on_every_token(model_output, data, dp_group):
        rows = [row[:-1] for row in model_output["log_probs"].unbind()]
        return torch.cat(rows).mean().square() / 50, {}

    assert compare(workers, on_every_token) == [2 * TREE, TREE]


def test_a_step_with_a_nan_is_skipped_as_verl_skips_it(workers):
    mine = runs.own_rows()
    mine[0].advantage = torch.nan
    fields = {"old_log_probs": runs.scores(workers[0], mine)[0]}
    change, logs = runs.update(workers[1], mine, fields, runs.ppo_loss())
    assert math.isnan(logs["grad_norm"])
    assert not change.any()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_mixed_precision_is_as_near_to_fp32_as_verls_is(one_rank, path, dtype):
    """Under fp16, verl scales the loss."""
    mine, changes = runs.own_rows(), []
    for shares, precision in (False, "fp32"), (False, dtype), (True, dtype):
        made = runs.worker(path, shares, {"mixed_precision": {"param_dtype": precision}})
        if made.engine.scaler is not None:  # verl's own is for a GPU, and off without one
            made.engine.scaler = type(made.engine.scaler)("cpu", init_scale=64.0)
        fields = {"old_log_probs": [torch.zeros(len(row.response)) for row in mine]}
        changes.append(runs.update(made, mine, fields, runs.ppo_loss("gpg"))[0])
    exact, stock, ours = changes
    assert 0 < (ours - exact).norm() < 1.5 * (stock - exact).norm() < exact.norm() / 5


@cases(
    ("settings", "reason"),
    {
        "logits": ({"calculate_sum_pi_squared": True}, "calculate_sum_pi_squared needs"),
        "temperatures": ({"temperature": torch.linspace(0.5, 1, len(ROWS))}, "one temperature"),
    },
)
def test_what_the_tree_cannot_run_shares_within_verls_micro_batches(workers, settings, reason):
    with pytest.warns(UserWarning, match=f"keeps verl's micro-batches.*{reason}"):
        run, trained = compare(workers, runs.ppo_loss(), **settings)
    assert TREE < run == trained < GIVEN


def test_an_engine_with_a_method_of_its_own_keeps_it(workers, monkeypatch):
    for made in workers:

        def doubled(*args, own=made.engine.prepare_model_outputs, **kwargs):
            return {name: 2 * x for name, x in own(*args, **kwargs).items()}

        monkeypatch.setattr(made.engine, "prepare_model_outputs", doubled)
    with pytest.warns(UserWarning, match="prepare_model_outputs is not verl's own"):
        compare(workers, runs.ppo_loss())


def test_dropout_is_shared_only_by_a_loss_that_is_a_sum_over_rows(one_rank, tmp_path):
    models.build("phi", "cpu", resid_pdrop=0.3).save_pretrained(tmp_path)
    workers, mine = both(str(tmp_path)), runs.own_rows()
    with pytest.warns(UserWarning, match="dropout"):
        assert compare(workers, runs.ppo_loss("geo_mean")) == [GIVEN, GIVEN]
    fields = {"old_log_probs": runs.scores(workers[0], mine)[0]}
    with runs.counting(workers[1]) as counts:
        runs.update(workers[1], mine, fields, runs.ppo_loss())
    assert counts == [TREE, TRAINED]


def test_bad_settings(one_rank, path):
    with pytest.raises(ValueError, match="max_tokens"):
        runs.worker(path, True, config={"policyhead_max_tokens": 0})
    ours = runs.worker(path, True, config={"policyhead_memory_bytes": 1000})
    with pytest.raises(ValueError, match="memory_bytes is 1,000"):
        runs.scores(ours, runs.own_rows())
    with pytest.raises(ValueError, match="needs policyhead_share_prefixes"):
        runs.worker(path, False, config={"policyhead_max_tokens": 9}, external_lib=runs.PLUGIN)
