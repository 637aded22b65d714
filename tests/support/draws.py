"""Random calls, each fixed by a seed, and their comparison with float64."""

import random
import re
from unittest import mock

import pytest
import torch

import policyhead as ph
from policyhead._head import plan
from tests.support import reference
from tests.support.helpers import DTYPES, GRAD_ERROR, assert_values

JUNK = [torch.nan, torch.inf, -torch.inf, -100.0]


def _restrided(tensor, strides, offset=0):
    reach = sum(max(n - 1, 0) * s for n, s in zip(tensor.shape, strides, strict=True))
    return tensor.new_zeros(offset + reach + 1).as_strided(tensor.shape, strides, offset)


class Draw:
    """Tokens and a head. `sizes` bounds the tokens, H and V."""

    def __init__(self, place, seed, sizes, group=None):
        torch.manual_seed(seed)
        self.place, self.group, self.rng = place, group, random.Random(seed)
        rng, (most, widest, largest) = self.rng, sizes
        n = rng.choice([rng.randint(1, most), rng.randint(most // 2, most)])
        rows = rng.randint(1, 6)
        shapes = [(n,), (rows, -(-n // rows)), (rows, -(-n // rows)), (2, rows, n // rows // 2 + 1)]
        self.shape = rng.choice(shapes)
        self.H = rng.choice([rng.randint(1, widest), 8 * rng.randint(1, widest // 8)])
        self.V = rng.choice([rng.randint(2, largest), rng.randint(largest // 2, largest)])
        self.dtypes = DTYPES + [torch.float64] * (place.backend == "torch")
        self.dtype = rng.choice([*self.dtypes, torch.bfloat16])
        self.mask = self.rand(*self.shape) < rng.choice([0.2, 0.6, 0.9, 1.0, 1.0])
        self.mask.view(-1)[rng.randrange(self.mask.numel())] = True
        self.targets = self.ids(*self.shape)
        self.temperature = rng.choice([1.0, 0.7, 1.6, 0.5 + self.rand(*self.shape)])
        # Too small to show, yet enough to drop the columns that a bias bans.
        self.tolerance = 1e-15 if seed % 3 == 0 else 0.0
        self.lists = {}
        if self.chance(0.25):
            support = self.ids(*self.shape, rng.randint(1, 20), padding=0.3)
            column = self.ids(*self.shape, 1) % support.shape[-1]
            self.lists["support"] = support.scatter(-1, column, self.targets[..., None])
        if self.chance(0.25):
            extra = self.ids(*self.shape, rng.randint(1, 5), padding=0.2)
            self.lists["extra_ids"] = extra.where(
                self.rand(*extra.shape) < 0.8, self.targets[..., None]
            )
        self.limits = plan.CPU._replace(
            chunk=max(4, most // rng.choice([2, 3, 6])), least_chunk=4, tile=largest // 2,
            skip_work=rng.choice([0, 0, 1 << 40]), overlap_work=rng.choice([0, n * self.H * 8]),
        )  # fmt: skip

    def chance(self, probability):
        return self.rng.random() < probability

    def rand(self, *shape):
        return torch.rand(shape).to(self.place.device)

    def randn(self, *shape):
        return torch.randn(shape).to(self.place.device)

    def ids(self, *shape, padding=0.0):
        ids = torch.randint(self.V, shape).to(self.place.device)
        return ids.masked_fill(self.rand(*shape) < padding, -1)

    def strided(self, tensor):
        """The same values, with axes in any order, gaps, and an offset."""
        if self.chance(0.5):
            return tensor.clone()
        axes, strides = list(range(tensor.dim())), [0] * tensor.dim()
        if self.chance(0.4):
            self.rng.shuffle(axes)
        stride = self.rng.choice([1, 1, 1, 2])
        for axis in reversed(axes):
            strides[axis] = stride
            stride = stride * tensor.shape[axis] + self.rng.choice([0, 0, 1, 8, stride])
        return _restrided(tensor, strides, self.rng.choice([0, 0, 1, 8])).copy_(tensor)

    def dirty(self, tensor, junk=None):
        """Strided, and with junk wherever the mask is 0."""
        if junk is None:
            junk = self.rng.choice(JUNK if tensor.is_floating_point() else [-100, -1, 10**9])
        mask = self.mask.view(self.shape + (1,) * (tensor.dim() - len(self.shape)))
        return self.strided(tensor.masked_fill(~mask, junk))

    def operand(self, values, per_token):
        """Clean values, and a tensor to pass: sometimes expanded, or with rows that overlap."""
        if not self.chance(0.15):
            return values, self.dirty(values) if per_token else self.strided(values)
        strides = list(values.stride())
        axis = self.rng.randrange(values.dim() - 1)
        strides[axis] = self.rng.choice([0, 1, 8] if per_token else [1, 8])
        shared = _restrided(values, strides)
        memory = shared.as_strided((shared.untyped_storage().nbytes() // shared.itemsize,), (1,))
        finite = values.flatten().nan_to_num(neginf=0)  # a ban would move onto a target
        memory.copy_(finite[torch.arange(len(memory)) % len(finite)])
        return shared.contiguous(), shared

    def tokens(self):
        """`targets`, `mask` and the lists, as a caller might pass them."""
        kind = self.rng.choice([None, torch.bool, torch.int64, torch.uint8, torch.float32])
        integer = self.rng.choice([torch.int64, torch.int64, torch.int32])
        return {
            "targets": self.dirty(self.targets.to(integer), -100 if kind is None else None),
            "mask": None if kind is None else self.strided(self.mask.to(kind)),
            **{name: self.dirty(ids.to(integer)) for name, ids in self.lists.items()},
        }

    def given_temperature(self):
        per_token = torch.is_tensor(self.temperature)
        return self.dirty(self.temperature) if per_token else self.temperature

    def _bans(self, values):
        """Some entries go far down or to -inf, but never a listed id's or a target's."""
        if self.chance(0.7):
            return values
        used = torch.cat([ids.flatten() for ids in (self.targets, *self.lists.values())])
        free = ~torch.isin(torch.arange(values.shape[-1], device=values.device), used)
        return values.masked_fill(free & (self.rand(len(free)) < 0.7), -torch.inf)

    def logits(self):
        """Logits to pass. Sets what `exact` and `check_grads` read."""
        values = self.randn(*self.shape, self.V) * self.rng.choice([1, 3, 3, 12])
        clean, given = self.operand(self._bans(values).to(self.dtype), per_token=True)
        self.matmul_dtype = torch.float64 if self.dtype == torch.float64 else torch.float32
        self.inputs, self.twins = [given.requires_grad_()], [reference.wide(clean)]
        self.raw = self.z = self.twins[0]
        self.rows = slice(None)
        return given

    def head(self):
        """Hidden states and a head to pass. Sets what `exact` and `check_grads` read."""
        rng, mixed = self.rng, self.chance(0.25)
        dtypes = [rng.choice(self.dtypes) if mixed else self.dtype for _ in range(3)]
        self.matmul_dtype = torch.promote_types(*dtypes[:2])
        height = self.V + rng.choice([0, 0, 1, 9])
        weight = self.randn(height, self.H) * rng.choice([1, 2, 4]) / self.H**0.5
        pairs = [
            self.operand(self.randn(*self.shape, self.H).to(dtypes[0]), per_token=True),
            self.operand(weight.to(dtypes[1]), per_token=False),
        ]
        if self.chance(0.5):
            bias = self.randn(height) - 50 * (self.rand(height) < rng.choice([0, 0, 0.3]))
            bias = self._bans(bias).to(dtypes[2])
            pairs.append((bias, self.strided(bias)))
        trained = rng.choice(["hwb", "hwb", "hwb", "hw", "h", "w", "hb", "wb", "b"])
        trained = "w" if trained == "b" and len(pairs) == 2 else trained
        self.rows, options = slice(0, height), {}
        if self.group is not None:
            cuts = [
                0,
                *sorted(rng.randint(0, height) for _ in range(self.group.size() - 1)),
                height,
            ]
            self.rows = slice(*cuts[self.group.rank() :][:2])
            options = {"group": self.group, "vocab_start": self.rows.start}
        given = [pairs[0][1], *(x[self.rows] for _, x in pairs[1:])]
        self.inputs = [x.requires_grad_(c in trained) for x, c in zip(given, "hwb", strict=False)]
        self.twins = [reference.wide(clean) for clean, _ in pairs]
        finish = {
            "logit_scale": rng.choice([1.0, 1.0, 0.4, 1.5]),
            "softcap": rng.choice([None, None, 4.0, 30.0]),
            "vocab_size": self.V if height > self.V else None,
        }
        self.raw = reference.logits(*self.twins)
        self.z = reference.finished(self.raw, **finish)
        hidden, weight, bias = [*self.inputs, None][:3]
        return hidden, ph.Head(weight, bias=bias, **finish, **options)

    def exact(self):
        """logp, entropy and any extra logp."""
        arguments = (self.z, self.targets, self.mask, self.temperature)
        return reference.listed_logprobs(*arguments, **self.lists)

    def run(self, call):
        """`call(compute)`, in a workspace between nearly none and more than enough."""
        share = self.rng.choice([None, None, 1.0, 2.0, 4.0, 10.0])
        self.overwrites = len(self.inputs) == 1 and self.chance(0.4)
        options = {"overwrite_logits": self.overwrites, "tolerance": self.tolerance}
        with mock.patch.object(plan, "limits_for", return_value=self.limits):
            if share is not None:
                with pytest.raises(ValueError, match="too small") as refusal:
                    call(self.place.compute(workspace_bytes=1))
                smallest = int(re.search(r"will do is (\d+)", str(refusal.value))[1])
                options["workspace_bytes"] = smallest + int(share * self.z.numel())
            return call(self.place.compute(**options))

    @property
    def steepness(self):
        """fp32 rounds in proportion to the logits' size, which is about 10 in the other tests."""
        largest = self.z.detach().nan_to_num(neginf=0).abs().amax(-1) / self.temperature
        return max(1.0, largest[self.mask].max().item() / 10)

    def check_values(self, ours, exact):
        wide = self.matmul_dtype == torch.float64
        assert ours.dtype == (torch.float64 if wide else torch.float32)
        assert_values(ours, exact, (1e-12 if wide else 2e-5) * self.steepness)

    def _scales(self, logit_grad):
        """Each gradient's norm if its terms did not cancel, which rounding errors never do."""
        squares = logit_grad.flatten(0, -2).square()
        if len(self.inputs) == 1:
            return [squares.sum().sqrt()]
        hidden, weight = (x.detach().flatten(0, -2).square().sum(1) for x in self.twins[:2])
        return [(squares * x).sum().sqrt() for x in (weight, hidden[:, None], 1)]

    def check_grads(self, ours, exact, upstream):
        leaves = [x for x in self.inputs if x.requires_grad]
        before = [x.detach().clone() for x in self.inputs]
        if not self.overwrites and self.chance(0.2):
            torch.autograd.grad(ours, leaves, [x + 1 for x, _ in upstream], retain_graph=True)
        grads = iter(torch.autograd.grad(ours, leaves, [x for x, _ in upstream]))
        *truths, logit_grad = torch.autograd.grad(
            exact, [*self.twins, self.raw], [x.double() for _, x in upstream]
        )
        for i, (given, truth, scale) in enumerate(
            zip(self.inputs, truths, self._scales(logit_grad), strict=False)
        ):
            if not self.overwrites:
                torch.testing.assert_close(given, before[i], rtol=0, atol=0, equal_nan=True)
            if not given.requires_grad:
                continue
            grad, size = next(grads), max(scale, truth.norm())
            assert (grad.dtype, grad.shape) == (given.dtype, given.shape)
            error = (grad.double() - (truth[self.rows] if i else truth)).norm()
            dtype = max(given.dtype, self.matmul_dtype, key=GRAD_ERROR.get)
            allowed = GRAD_ERROR[dtype] * size * (self.steepness if dtype.itemsize > 2 else 1)
            info = torch.finfo(given.dtype)
            underflow = info.smallest_normal * info.eps * grad.numel() ** 0.5
            assert error <= allowed + underflow, f"input {i}: relative error {error / size:.3g}"
            assert i or not grad[~self.mask].any()


def check_logprobs(draw, from_logits=False):
    """Any of the three results, under any upstream gradient."""
    function = ph.token_logprobs if from_logits else ph.linear_logprobs
    sources = [draw.logits()] if from_logits else draw.head()
    options = {"temperature": draw.given_temperature(), "entropy": draw.chance(0.6)}
    options |= draw.tokens()
    out = draw.run(lambda compute: function(*sources, **options, compute=compute))
    results = (out.logp, out.entropy, out.extra_logp)
    pairs = [(a, b) for a, b in zip(results, draw.exact(), strict=False) if a is not None]
    assert len(pairs) == 1 + options["entropy"] + ("extra_ids" in options)
    for ours, exact in pairs:
        draw.check_values(ours, exact)
    used = [pair for pair in pairs if draw.chance(0.7)] or pairs[:1]
    active = draw.rand(*draw.shape) < draw.rng.choice([0.3, 1.0, 1.0])
    size, upstream = draw.rng.choice([1e-2, 1.0, 1.0, 16.0]), []
    for ours, _ in used:
        rows = active if ours.dim() == active.dim() else active[..., None]
        clean = (size * draw.randn(*ours.shape) * rows).to(ours.dtype)
        expanded = clean.new_tensor(size).expand(clean.shape)  # as `sum` gives
        upstream.append((expanded, expanded) if draw.chance(0.15) else (draw.dirty(clean), clean))
    draw.check_grads(*zip(*used, strict=True), upstream)
