"""Made-up rollouts in the shapes that RL runs have. The token ids are random."""

import random
from typing import NamedTuple


class Sample(NamedTuple):
    prompt: list[int]
    completion: list[int]
    advantage: float


class Workload(NamedTuple):
    """Lengths are log-normal, and each turn of an episode is a sample of its own."""

    system_prompt: int  # tokens that all prompts share
    prompt: int  # a prompt's own tokens, on average
    median_completion: int
    longest_completion: int
    groups: int
    group_size: int  # with 1, all rollouts have equal lengths and none is tied
    turns: int = 1
    ties: bool = True  # two groups in five have equal rewards

    def samples(self, vocab: int) -> list[Sample]:
        draw = random.Random(0)

        def tokens(count: int) -> list[int]:
            return [draw.randrange(1, vocab) for _ in range(count)]

        system, samples, alike = tokens(self.system_prompt), [], self.group_size == 1
        for group in range(self.groups):
            own = self.prompt if alike else int(self.prompt * draw.uniform(0.5, 1.5))
            prompt, difficulty = system + tokens(own), draw.lognormvariate(0, 0.4)
            for _ in range(self.group_size):
                history, advantage = prompt, 1.0 if len(samples) % 2 else -1.0
                if alike or group % 5 not in (1, 3):
                    advantage = draw.gauss(0, 1)
                elif self.ties:
                    advantage = 0.0
                for _ in range(self.turns):
                    length = self.longest_completion
                    if not alike:
                        typical = self.median_completion * difficulty
                        length = max(1, min(length, int(typical * draw.lognormvariate(0, 0.5))))
                    completion = tokens(length)
                    samples.append(Sample(history, completion, advantage))
                    history = history + completion + tokens(2 * self.median_completion)  # a tool
        return samples


WORKLOADS = {
    "alike": Workload(0, 256, 1792, 1792, groups=8, group_size=1),
    "short": Workload(60, 90, 250, 1024, groups=10, group_size=8),
    "reasoning": Workload(40, 120, 1500, 4096, groups=5, group_size=8),
    "context": Workload(500, 1500, 300, 1024, groups=5, group_size=8),
    "agent": Workload(1500, 300, 120, 512, groups=5, group_size=4, turns=4),
    "no-ties": Workload(60, 90, 250, 1024, groups=10, group_size=8, ties=False),
    "long-prompt": Workload(32_768, 0, 300, 1024, groups=1, group_size=16),
}
