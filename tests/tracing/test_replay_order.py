"""Replay when calls, or the keys in a file, are reordered."""

import asyncio
import json

from support.traced import make_counting_lm, make_failing_lm, using_tools

from declaim import Module, Predict, capture, context, replay


class Branches(Module):
    """Each branch asks its own question, then one that all share, then one that depends on the shared reply."""

    def __init__(self, delays):
        self.delays = delays
        self.ask = Predict("question -> answer")

    async def aforward(self):
        return await asyncio.gather(*map(self.run_branch, "abc"))

    async def run_branch(self, name):
        await self.ask.acall(question=name)
        for _ in range(self.delays[name]):
            await asyncio.sleep(0)
        shared = await self.ask.acall(question="shared")
        return (await self.ask.acall(question=name + shared.answer)).answer


def test_branches_of_one_module_get_their_own_replies_to_same_request(tmp_path):
    with context(lm=make_counting_lm()), capture(tmp_path / "t.jsonl"):
        recorded = Branches({"a": 40, "b": 20, "c": 1})()
    with context(lm=make_failing_lm()), replay(tmp_path / "t.jsonl") as replayed:
        assert Branches({"a": 1, "b": 20, "c": 40})() == recorded
    assert replayed.served == 9


def test_sequential_calls_under_asyncio_run_are_live_after_divergence():
    ask = Predict("question -> answer")

    async def run_sequentially(questions):
        return [(await ask.acall(question=question)).answer for question in questions]

    with context(lm=make_counting_lm()), capture() as trace:
        asyncio.run(run_sequentially("abc"))
    with context(lm=make_counting_lm("new")), replay(trace, mode="until_divergence"):
        assert asyncio.run(run_sequentially("aXc")) == ["reply 1", "new 1", "new 2"]


def test_file_whose_keys_were_sorted_still_replays(tmp_path):
    def stock(item: str, branch: str) -> dict:
        """How many are in stock."""
        return {"shelf": 1, "back": 2}

    agent = Predict("question -> answer", tools=[stock], lm=using_tools(("stock", {"item": "tea", "branch": "x"})))
    path = tmp_path / "t.jsonl"
    with capture(path):
        recorded = agent(question="?").answer
    records = map(json.loads, path.read_text().splitlines())
    path.write_text("".join(json.dumps(record, sort_keys=True) + "\n" for record in records))
    with replay(path) as replayed:
        assert agent(question="?").answer == recorded
    assert (replayed.served, replayed.live) == (3, 0)
