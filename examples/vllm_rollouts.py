"""From what vLLM returns to two updates, with a correction for the sampler's own rounding.

`rollouts_from` takes the result of

    llm = LLM(model, logprobs_mode="processed_logprobs", return_sampling_mask=True)
    settings = SamplingParams(n=GROUP_SIZE, temperature=TEMPERATURE, top_k=TOP_K, logprobs=0)
    outputs = llm.generate(prompts, settings)

Without that mode, vLLM reports log-probabilities from before its temperature. The sampling mask
lists the ids that top-k and top-p kept. It needs vLLM 0.28 and a `top_k`; if you sample from the
whole vocabulary, leave both out. So that this runs anywhere, `generate` below samples with
`ph.sample` and returns records with vLLM's fields. Run it with `python examples/vllm_rollouts.py`.
"""

import dataclasses
from types import SimpleNamespace

import torch
from own_loop import LONGEST_COMPLETION, QUESTIONS, prompt_for, set_up

import policyhead as ph

GROUP_SIZE, UPDATES = 8, 2
TEMPERATURE, TOP_K = 0.7, 20


def rollouts_from(outputs, rewards):
    """`outputs` has a `RequestOutput` for each prompt, and `rewards` one for each completion."""
    pairs = [(request, completion) for request in outputs for completion in request.outputs]
    masks = [getattr(completion, "sampling_mask", None) for _, completion in pairs]
    return ph.Rollouts(
        prompt_ids=[request.prompt_token_ids for request, _ in pairs],
        completion_ids=[completion.token_ids for _, completion in pairs],
        sampler_logp=[
            [top[token].logprob for token, top in zip(x.token_ids, x.logprobs, strict=True)]
            for _, x in pairs
        ],
        support=None if masks[0] is None else [mask.token_ids for mask in masks],
        temperature=TEMPERATURE,
        advantages=ph.advantages.group_relative(rewards, GROUP_SIZE),
    )


def generate(model, prompt):
    """Stands in for vLLM."""
    drawn = ph.sample(
        model,
        [prompt],
        n=GROUP_SIZE,
        max_new_tokens=LONGEST_COMPLETION,
        temperature=TEMPERATURE,
        top_k=TOP_K,
    )
    outputs = []
    for ids, logp, kept in zip(
        drawn.completion_ids, drawn.sampler_logp, drawn.support, strict=True
    ):
        logprobs = [{x: SimpleNamespace(logprob=float(y))} for x, y in zip(ids, logp, strict=True)]
        mask = SimpleNamespace(token_ids=kept.tolist())
        outputs.append(SimpleNamespace(token_ids=ids, logprobs=logprobs, sampling_mask=mask))
    return SimpleNamespace(prompt_token_ids=prompt, outputs=outputs)


def main():
    model, tokenizer, optimizer, steps = set_up(__doc__)
    objective = ph.objectives.with_sampler_correction(ph.objectives.dapo())
    for step in range(steps):
        outputs = [generate(model, prompt_for(tokenizer, question)) for question in QUESTIONS[:2]]
        lengths = [
            len(completion.token_ids) for request in outputs for completion in request.outputs
        ]
        rewards = -torch.tensor(lengths, dtype=torch.float32)

        rollouts = rollouts_from(outputs, rewards)
        # The second update is off-policy, so both need the log-probabilities from before the first.
        old_logp = [scores.logp for scores in ph.score(model, rollouts)]
        rollouts = dataclasses.replace(rollouts, old_logp=old_logp)
        for _ in range(UPDATES):
            metrics = ph.forward_backward(model, rollouts, objective).metrics
            optimizer.step()
            optimizer.zero_grad()
        print(
            f"step {step + 1}: reward {rewards.mean():.2f}, "
            f"clipped {metrics['clip_fraction']:.0%}, sampler gap {metrics['sampler_gap']:.5f}"
        )


if __name__ == "__main__":
    main()
