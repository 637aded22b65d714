"""Patched models that a release pickled still work. `stored/write.py` says how each was made."""

import copy
import io
import json
import lzma
import pickle
from pathlib import Path

import pytest
import torch

import policyhead as ph
from tests.support import alone, models
from tests.support.helpers import assert_values
from tests.support.models import assert_same, gradients

transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.skipif(not models.is_recent(), reason="a newer transformers wrote the pickles"),
    pytest.mark.filterwarnings("error:policyhead"),
]
STORED = Path(__file__).with_name("stored")
KINDS = ["plain", "compute", "softcap", "scale", "trl"]
RELEASES = {"7f2f183": KINDS, "d156ed3": [*KINDS, "sharing", "unshared", "trl-options"]}


def stored(*kinds):
    """Parametrises a test by the pickles of these kinds, or by all."""
    names = [f"{x}/{kind}" for x in RELEASES for kind in RELEASES[x] if kind in kinds or not kinds]
    return pytest.mark.parametrize("name", names)


def load(name, again=False):
    """The model, some ids, and the log-probabilities that the release gave for them."""
    release, kind = name.split("/")
    if kind.startswith("trl"):
        pytest.importorskip("trl.trainer.utils")
    model = pickle.loads(lzma.decompress((STORED / f"{name}.pickle.xz").read_bytes()))
    record = json.loads((STORED / release / "logp.json").read_text())
    model = pickle.loads(pickle.dumps(model)) if again else model
    return model, torch.tensor(record["ids"]), record["logp"][kind]


@pytest.fixture(params=[False, True], ids=["as stored", "pickled again"])
def loaded(request, name):
    return load(name, again=request.param)


def never_patched(model):
    twin = type(model)(copy.deepcopy(model.config))
    twin.load_state_dict(model.state_dict())
    return twin.double()


def from_logits(model, ids, temperature=1.0):
    table = (model(input_ids=ids).logits[:, :-1].double() / temperature).log_softmax(-1)
    return table.gather(-1, ids[:, 1:, None])[..., 0], table


def from_the_head(model, ids, **options):
    def score(hidden, head):
        return ph.linear_logprobs(hidden[:, :-1], head, ids[:, 1:], **options)

    return model(input_ids=ids, policyhead=score).logp


def check(model, logp, ids, temperature=1.0):
    """Compares values and gradients with the logits' own, and returns the whole distributions."""
    twin, weights = never_patched(model), torch.randn(logp.shape)
    exact, table = from_logits(twin, ids, temperature)
    assert_values(logp, exact)
    assert_same(gradients(model, (weights * logp).sum()), gradients(twin, (weights * exact).sum()))
    return table.detach()


def held_by(model):
    """Every object that a pickle of the model would hold."""
    found = []

    class Walker(pickle.Pickler):
        def persistent_id(self, value):
            found.append(value)

    Walker(io.BytesIO()).dump(model)
    return found


@stored()
def test_it_gives_the_releases_log_probabilities_and_the_right_gradient(loaded):
    model, ids, released = loaded
    logp = from_the_head(model, ids, compute=ph.Compute())
    assert_values(logp, released)
    check(model, logp, ids)
    assert_values(from_logits(model, ids)[0], released)


@stored()
def test_it_can_be_unpatched_and_patched_again(name):
    model, ids, released = load(name)
    ph.unpatch(model)
    assert b"policyhead" not in pickle.dumps(model)
    assert_values(from_logits(model, ids)[0], released)
    assert_values(from_the_head(ph.patch(model), ids), released)


@stored("compute")
def test_it_keeps_its_compute(loaded):
    model, ids, _ = loaded
    expected = ph.Compute(
        backend="torch", workspace_bytes=1, overwrite_logits=True, round_logits=True, tolerance=0.1
    )
    assert {x for x in held_by(model) if isinstance(x, ph.Compute)} == {expected}
    with torch.autocast("cpu"), pytest.raises(ValueError, match="workspace_bytes=1 is too small"):
        from_the_head(model, ids)


@stored("plain", "sharing", "unshared")
def test_it_shares_prefixes_only_if_it_did(loaded, name):
    model, ids, _ = loaded
    from_the_head(model, ids)  # so that the trial's tokens are not counted
    with alone.watching(model) as passes:
        from_the_head(model, ids)
    prefixes = {tuple(row[: end + 1]) for row in ids.tolist() for end in range(len(row))}
    expected = len(prefixes) if name.endswith("/sharing") else ids.numel()
    assert [tokens for tokens, _ in passes] == [expected]


@stored("trl", "trl-options")
def test_it_answers_trls_call_with_the_options_that_it_had(loaded, name):
    """TRL's own forward does not survive a pickle, so only ours can give these fields."""
    model, ids, _ = loaded
    out = model(input_ids=ids, labels=ids, fused_lm_head=True)
    table = check(model, out.log_probs, ids, temperature=0.7)
    if name.endswith("/trl"):
        assert_values(out.entropy, -(table.exp() * table).sum(-1))
        return
    assert out.entropy is None
    assert_values(out.mean_logits, model(input_ids=ids).logits[:, :-1].mean(-1) / 0.7)
    # Its head is in fp32, so autocast changes nothing once the backbone is exempt from it.
    model.model.forward = torch.autocast("cpu", enabled=False)(model.model.forward)
    with torch.autocast("cpu"):
        assert_values(model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs, out.log_probs)
