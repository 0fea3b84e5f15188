"""Retrieve passages with embeddings, answer from them, and score the answers with an LM judge."""

import dspy
import numpy as np
from dspy.evaluate import SemanticF1
from shared_setup import configure_lm, write_result

configure_lm(dspy)
CORPUS = ["Basalt is a volcanic rock.", "Chalk is made of plankton shells.", "Slate forms from shale."]
KEYWORDS = ["basalt", "chalk", "slate"]


def embed_texts(texts):
    return np.array([[float(keyword in text.lower()) + 0.01 for keyword in KEYWORDS] for text in texts])


search = dspy.retrievers.Embeddings(embedder=dspy.Embedder(embed_texts), corpus=CORPUS, k=1)


class RAG(dspy.Module):
    def __init__(self):
        self.respond = dspy.ChainOfThought("context, question -> response")

    def forward(self, question):
        context = search(question).passages
        return dspy.Prediction(context=context, response=self.respond(context=context, question=question).response)


row = dspy.Example(question="What is chalk made of?", response="Plankton shells.").with_inputs("question")
prediction = RAG()(**row.inputs())
score = dspy.Evaluate(devset=[row], metric=SemanticF1(), num_threads=2, display_progress=False)(RAG()).score
write_result(context=prediction.context, response=prediction.response, score=score)
