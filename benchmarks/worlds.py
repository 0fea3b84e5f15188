"""Simulated models whose true accuracy under any prompt is known. Standard library only.

A row is `q17`, and its answer `a17`. It has a hidden topic and difficulty, and a hidden effect as a demo. An
instruction counts only through the tokens `style-N` and `rule-TOPIC` in it. The probability of a right answer is a
logistic function of those, so it is the same in any library's prompt format. Like a greedy model, a world always
gives one prompt the same answer.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from itertools import combinations
from math import exp, sqrt
from statistics import NormalDist, fmean
from typing import NamedTuple

TOPICS = 12
POPULATION = range(10_000, 11_000)  # the rows of the true score, which no search sees


@cache
def hash_uniform(*key: object) -> float:
    return (int.from_bytes(blake2b(repr(key).encode(), digest_size=6).digest()) + 0.5) / 2**48


def hash_normal(*key: object) -> float:
    return NormalDist().inv_cdf(hash_uniform(*key))


def find_rows(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\bq(\d+)\b", text)]


class Prompt(NamedTuple):
    style: str
    rules: tuple[int, ...]
    demos: tuple[int, ...]

    @classmethod
    def parse(cls, instruction: str, demos: Iterable[int]) -> Prompt:
        rules = {int(topic) for topic in re.findall(r"rule-(\d+)", instruction)}
        return cls("".join(re.findall(r"style-(\d+)", instruction)[:1]), (*sorted(rules),), (*sorted(set(demos)),))


@dataclass(frozen=True)
class World:
    """Effects are in log-odds."""

    base: float
    demo_effect: float  # how much demos differ
    coverage: float  # for a demo on the row's topic
    styles: float  # how much instructions differ
    interaction: float  # of an instruction with its demos, which no sum of the two predicts
    rule: float  # for a rule on the row's topic
    stable_share: float  # the share of rows whose noise is the same under every prompt
    steps: tuple[str, ...] = ("answer",)
    train_size: int = 60

    def get_probability(self, seed: int, step: str, prompt: Prompt, row: int) -> float:
        if row in prompt.demos:
            return 0.98
        log_odds = self._get_log_odds(seed, step, prompt)[get_topic(seed, row)] - hash_normal(seed, "difficulty", row)
        return 1 / (1 + exp(-log_odds))

    @cache  # noqa: B019 - the worlds exist until the process exits
    def _get_log_odds(self, seed: int, step: str, prompt: Prompt) -> list[float]:
        style, rules, demos = prompt
        log_odds = self.base + 0.5 * (1 - exp(-len(demos) / 3)) - 0.03 * len(rules)
        log_odds += (
            self.demo_effect * sum(hash_normal(seed, step, "worth", demo) for demo in demos) / sqrt(len(demos) or 1)
        )
        if style:
            log_odds += self.styles * hash_normal(seed, step, "style", style) + self.interaction * hash_normal(
                seed, step, prompt
            )
        covered = {get_topic(seed, demo) for demo in demos}
        return [log_odds + self.coverage * (topic in covered) + self.rule * (topic in rules) for topic in range(TOPICS)]

    def is_correct(self, seed: int, step: str, prompt: Prompt, row: int) -> bool:
        is_stable = hash_uniform(seed, "steady", row) < self.stable_share
        return hash_uniform(seed, step, row, is_stable or prompt) < self.get_probability(seed, step, prompt, row)

    def compute_true_score(self, seed: int, prompts: dict[str, Prompt]) -> float:
        """An answer is right when every step is."""
        probabilities = [1.0] * len(POPULATION)
        for step, prompt in prompts.items():
            probabilities = [
                probability * self.get_probability(seed, step, prompt, row)
                for probability, row in zip(probabilities, POPULATION, strict=True)
            ]
        return 100 * fmean(probabilities)


@dataclass(frozen=True)
class AdditiveWorld(World):
    """The probability of a right answer is `base` plus the sum of the demos' hidden values."""

    def get_probability(self, seed: int, step: str, prompt: Prompt, row: int) -> float:
        skill = self.base + sum(self.demo_effect * (2 * hash_uniform(seed, "value", demo) - 1) for demo in prompt.demos)
        return min(max(skill, 0.02), 0.98)


@dataclass(frozen=True)
class WorstDemoWorld(World):
    """Only the demo with the lowest hidden value has an effect."""

    def get_probability(self, seed: int, step: str, prompt: Prompt, row: int) -> float:
        values = [self.demo_effect * (1 + hash_normal(seed, "value", demo)) for demo in prompt.demos]
        return 1 / (1 + exp(hash_normal(seed, "difficulty", row) - self.base - min(values, default=0)))


@dataclass(frozen=True)
class DemoPairWorld(World):
    """Each pair of demos has its own effect, which no sum over single demos predicts."""

    def get_probability(self, seed: int, step: str, prompt: Prompt, row: int) -> float:
        groups = [*combinations(prompt.demos, 1), *combinations(prompt.demos, 2)]
        effect = self.demo_effect * sum(hash_normal(seed, "value", group) for group in groups)
        return 1 / (1 + exp(hash_normal(seed, "difficulty", row) - self.base - effect))


def get_topic(seed: int, row: int) -> int:
    return int(TOPICS * hash_uniform(seed, "topic", row) ** 1.5)  # some topics are commoner


def propose_instruction(seed: int, number: int, request: str) -> str:
    """Return an instruction with the rules in `request` and about 70% of its hints, often in the same style."""
    hints = {int(topic) for topic in re.findall(r"hint-(\d+)", request)}
    current = Prompt.parse(request, ())
    rules = {*current.rules, *(topic for topic in hints if hash_uniform(seed, "learns", number, topic) < 0.7)}
    style = current.style if hints and hash_uniform(seed, "keeps", number) < 0.6 else number
    return " ".join(["Answer well.", f"style-{style}", *(f"rule-{topic}" for topic in sorted(rules))])


WORLDS = {
    "demos differ": World(
        base=-0.4, demo_effect=0.5, coverage=0.2, styles=0.2, interaction=0, rule=1.0, stable_share=0.6
    ),
    "topics": World(base=-1.0, demo_effect=0.1, coverage=1.8, styles=0.2, interaction=0, rule=2.5, stable_share=0.6),
    "noisy, interacting": World(
        base=0.0, demo_effect=0.15, coverage=0.2, styles=0.45, interaction=0.25, rule=0.6, stable_share=0
    ),
    "two steps": World(
        base=0.5,
        demo_effect=0.35,
        coverage=0.6,
        styles=0.35,
        interaction=0.1,
        rule=1.5,
        stable_share=0.6,
        steps=("note", "answer"),
    ),
}
# In these worlds only demos have an effect.
_NO_OTHER_EFFECTS = {"coverage": 0, "styles": 0, "interaction": 0, "rule": 0}
DEMO_WORLDS = {
    "additive": AdditiveWorld(base=0.5, demo_effect=0.15, stable_share=0.6, train_size=40, **_NO_OTHER_EFFECTS),
    # Random search was not tuned on these two.
    "worst demo": WorstDemoWorld(base=0, demo_effect=0.8, stable_share=0.3, **_NO_OTHER_EFFECTS),
    "demo pairs": DemoPairWorld(base=0, demo_effect=0.2, stable_share=0.3, **_NO_OTHER_EFFECTS),
}
ALL_WORLDS = WORLDS | DEMO_WORLDS
