"""Programs that Ray workers import by name."""

import asyncio
import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from declaim import DummyLM, InputField, Module, OutputField, Predict, Prediction, Signature, Tool


class Size(BaseModel):
    letters: int


class Measure(Signature):
    word: str = InputField()
    size: Size = OutputField()


def make_measuring_lm(**options):
    def make_answer(messages):
        word = next(word for word in messages[-1]["content"].split() if word.startswith("w-") or word == "garbled")
        return {"size": {"letters": len(word) + 100 * ("Add 100" in messages[0]["content"])}}

    return DummyLM(lambda messages: "no" if "garbled" in str(messages) else make_answer(messages), **options)


class CustomInitError(Exception):
    def __init__(self, word, reason):
        super().__init__(f"{word} is {reason}")
        self.reason = reason


class WordMeasurer(Module):
    def __init__(self):
        self.measure = Predict(Measure)

    def forward(self, word):
        if word == "custom_error":
            raise CustomInitError(word, "invalid") from KeyError(word)
        if word == "unpicklable_error":
            raise RuntimeError(threading.Lock())
        return Prediction(size=threading.Lock()) if word == "lock" else self.measure(word=word)


class BudgetedMeasurer(WordMeasurer):
    def __init__(self, budget):
        super().__init__()
        self.budget = budget

    def forward(self, word):
        with self.budget:
            return self.measure(word=word)


class ThreadedMeasurer(WordMeasurer):
    def forward(self, word):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.measure, word=word).result()


class ConcurrencyBarrier(Module):
    """Returns only once `party_count` calls have been in progress in its process concurrently."""

    arrived_count = 0

    async def aforward(self, party_count):
        self.arrived_count += 1
        async with asyncio.timeout(30):
            while self.arrived_count < party_count:
                await asyncio.sleep(0.01)
        return os.getpid()


class CrashingMeasurer(WordMeasurer):
    def forward(self, word, marker=None):
        result = self.measure(word=word)
        if word == "w-poison" or (marker and not Path(marker).exists()):
            if marker:
                Path(marker).touch()
            os._exit(1)
        time.sleep(0.05)
        return result


def append_line(path: str) -> None:
    with open(path, "a") as file:
        print("called", file=file)


class CrashesAfterTool(Module):
    def forward(self, path, repeatable):
        Tool(append_line, repeatable=repeatable)(path=path)
        if Path(path).read_text() == "called\n":
            os._exit(1)
        return "finished"


class NeverFinishes(Module):
    async def aforward(self, directory, name):
        Path(directory, f"started-{name}").touch()
        try:
            await asyncio.sleep(600)
        finally:
            Path(directory, f"ended-{name}").touch()


class EngineInspector(Module):
    def forward(self, lm, text):
        from declaim.lm.local.engine import LlamaCppEngine

        reply = lm(text)
        return reply, os.getpid(), [id(value) for value in gc.get_objects() if type(value) is LlamaCppEngine]


global_predictor = Predict(Measure)


def measure_via_global(word):
    return global_predictor(word=word)


class SharedPredictorUser(Module):
    class_predictor = Predict(Measure)

    def forward(self, word):
        return global_predictor(word=word).size.letters, self.class_predictor(word=word).size.letters


current_module = sys.modules[__name__]


def measure_via_module(word):
    return current_module.global_predictor(word=word)
