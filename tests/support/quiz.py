"""A parity task that every optimizer can improve, and a scripted model for it.

The question is `item N` and the answer is `even` or `odd`. The model answers correctly if its prompt contains
EFFECTIVE_INSTRUCTION or a demo, and otherwise always answers `even`.
"""

import json
import re
import threading

import declaim

EFFECTIVE_INSTRUCTION = "Check the parity."
OPTIMIZERS = {
    "BootstrapFewShotWithRandomSearch": {"num_candidate_programs": 3, "max_labeled_demos": 2},
    "COPRO": {"breadth": 3, "depth": 2},
    "MIPROv2": {},
    "GEPA": {"max_metric_calls": 300},
    "SIMBA": {"bsize": 6, "num_candidates": 2, "max_steps": 2},
    "optimize": {},
}


def get_parity(number):
    return "odd" if number % 2 else "even"


def build_rows(count=40, start=0):
    numbers = range(start, start + count)
    return [declaim.Example(question=f"item {n}", answer=get_parity(n)).with_inputs("question") for n in numbers]


def match_answer(example, prediction, trace=None):
    return example.answer == prediction.answer


def get_item_number(message):
    return int(re.search(r"item (\d+)", message["content"])[1])


def get_demo_numbers(messages):
    return [get_item_number(message) for message in messages[1:-1] if message["role"] == "user"]


def is_proposal(messages):
    return bool(re.search('"(proposed_instruction|summary|module_advice)"', messages[0]["content"]))


def has_instruction_or_demo(messages):
    return EFFECTIVE_INSTRUCTION in messages[0]["content"] or len(messages) > 2


def build_proposal(messages, text=EFFECTIVE_INSTRUCTION):
    if "module_advice" in messages[0]["content"]:
        steps = json.loads(re.search(r"^steps: (.*)", messages[-1]["content"], re.MULTILINE)[1])
        return {"discussion": "", "module_advice": dict.fromkeys(steps, text)}
    return {"summary": "Numbers."} if '"summary"' in messages[0]["content"] else {"proposed_instruction": text}


class ScriptedModel:
    """`lm` is correct if `answers_correctly(messages)`. `requests` records every request, including proposals."""

    def __init__(
        self,
        answers_correctly=has_instruction_or_demo,
        propose=build_proposal,
        before_request=lambda messages: None,
        **options,
    ):
        self.answers_correctly = answers_correctly
        self.propose = propose
        self.before_request = before_request
        self.requests = []
        self.lock = threading.Lock()
        self.lm = declaim.DummyLM(self.build_reply, **options)

    def build_reply(self, messages):
        with self.lock:
            self.requests.append(messages)
        self.before_request(messages)
        if is_proposal(messages):
            return self.propose(messages)
        answer = get_parity(get_item_number(messages[-1])) if self.answers_correctly(messages) else "even"
        names = re.findall(r'"(\w+)":', messages[0]["content"].rpartition("JSON:")[2])
        return dict.fromkeys(names, answer)

    @property
    def rollouts(self):
        return [messages for messages in self.requests if not is_proposal(messages)]


def configure_model(*args, **options):
    model = ScriptedModel(*args, **options)
    declaim.configure(lm=model.lm)
    return model


def build_student():
    return declaim.Predict("question -> answer")


class TwoSteps(declaim.Module):
    def __init__(self):
        self.think = declaim.Predict("question -> note")
        self.decide = declaim.Predict("question, note -> answer")

    def forward(self, question):
        return self.decide(question=question, note=self.think(question=question).note)


def run_optimizer(name, program=None, *, trainset=None, valset=None, metric=match_answer, **options):
    """Run an optimizer by name, with small settings."""
    program = program or build_student()
    data = {"trainset": build_rows() if trainset is None else trainset, "valset": valset}
    options = {"display_progress": False, **OPTIMIZERS.get(name, {}), **options}
    if name == "optimize":
        return declaim.optimize(program, metric=metric, **data, **options)
    return getattr(declaim, name)(metric=metric, **options).compile(program, **data)


def evaluate_program(program):
    return declaim.Evaluate(devset=build_rows(20, 1000), metric=match_answer, display_progress=False)(program).score
