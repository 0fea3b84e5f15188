"""A classification task with generated messages, an embedding function, and models of a chosen accuracy for it."""

import random
import zlib
from typing import Literal

import declaim

WORDS_BY_TOPIC = {
    "billing": ["charge", "invoice", "refund", "payment", "price", "receipt"],
    "shipping": ["parcel", "courier", "tracking", "delivery", "depot", "address"],
    "account": ["password", "login", "profile", "username", "locked", "email"],
}
FILLER_WORDS = ["please", "help", "today", "again", "about", "thanks", "hello", "urgent"]
UNRELATED_MESSAGE = "Will snow fall on Kyoto by midnight?"


class Route(declaim.Signature):
    """Route a message."""

    message: str = declaim.InputField()
    topic: Literal["billing", "shipping", "account"] = declaim.OutputField()


def build_rows(count, seed=0):
    rng = random.Random(seed)
    rows = []
    for topic in rng.choices(list(WORDS_BY_TOPIC), k=count):
        words = rng.sample(WORDS_BY_TOPIC[topic], 3) + rng.sample(FILLER_WORDS, 2)
        rows.append({"message": " ".join(rng.sample(words, len(words))), "topic": topic})
    return rows


def find_topic(message):
    return next((topic for topic, words in WORDS_BY_TOPIC.items() if set(words) & set(message.split())), "account")


def embed_words(texts):
    """Count each text's words in hash buckets."""
    buckets = [[zlib.crc32(word.encode()) % 128 for word in text.split()] for text in texts]
    return [[float(indexes.count(index)) for index in range(128)] for indexes in buckets]


def match_topic(example, prediction):
    return example.topic == prediction.topic


class CountingModel:
    """Answer with `get_topic(message)`, and record the messages."""

    def __init__(self, get_topic=find_topic):
        self.get_topic = get_topic
        self.messages = []
        self.lm = declaim.DummyLM(self.answer_request)

    def answer_request(self, messages):
        if "proposed_instruction" in messages[0]["content"]:
            return {"proposed_instruction": "Route it."}
        self.messages.append(messages[-1]["content"])
        return {"topic": self.get_topic(messages[-1]["content"])}


def optimize_route(rows, program=None, **options):
    options = {"metric": match_topic, "budget": declaim.Budget(lm_calls=150), "display_progress": False, **options}
    return declaim.optimize(program or declaim.Predict(Route), trainset=rows, **options)
