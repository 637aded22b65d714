"""From what vLLM returns to two updates, with a correction for the sampler's own rounding.

`rollouts_from` takes the result of

    llm = LLM(model, logprobs_mode="processed_logprobs")
    outputs = llm.generate(prompts, SamplingParams(n=GROUP_SIZE, logprobs=0))

Without that mode, vLLM reports log-probabilities from before its temperature. So that this runs
anywhere, `generate` below samples with transformers and returns records with vLLM's fields. Run it
with `python examples/vllm_rollouts.py`.
"""

import dataclasses
from types import SimpleNamespace

import torch
from own_loop import QUESTIONS, prompt_for, sample, set_up

import policyhead as ph

GROUP_SIZE, UPDATES = 8, 2


def rollouts_from(outputs, rewards):
    """`outputs` has a `RequestOutput` for each prompt, and `rewards` one for each completion."""
    pairs = [(request, completion) for request in outputs for completion in request.outputs]
    return ph.Rollouts(
        prompt_ids=[request.prompt_token_ids for request, _ in pairs],
        completion_ids=[completion.token_ids for _, completion in pairs],
        sampler_logp=[
            [top[token].logprob for token, top in zip(x.token_ids, x.logprobs, strict=True)]
            for _, x in pairs
        ],
        advantages=ph.advantages.group_relative(rewards, GROUP_SIZE),
    )


def generate(model, prompt):
    """Stands in for vLLM."""
    completions, outputs = sample(model, prompt, GROUP_SIZE), []
    drawn = ph.Rollouts(prompt_ids=[prompt] * GROUP_SIZE, completion_ids=completions)
    for ids, scores in zip(completions, ph.score(model, drawn), strict=True):
        pairs = zip(ids, scores.logp.tolist(), strict=True)
        logprobs = [{token: SimpleNamespace(logprob=logp)} for token, logp in pairs]
        outputs.append(SimpleNamespace(token_ids=ids, logprobs=logprobs))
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
            f"step {step + 1}: reward {rewards.mean():.2f}, clipped {metrics['clip_fraction']:.0%}"
        )


if __name__ == "__main__":
    main()
