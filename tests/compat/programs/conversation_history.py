"""Append each turn to a History, and find the earlier turn in the next request."""

import dspy
from shared_setup import configure_lm, write_result

configure_lm(dspy)


class Chat(dspy.Signature):
    question: str = dspy.InputField()
    history: dspy.History = dspy.InputField()
    answer: str = dspy.OutputField()


chat = dspy.Predict(Chat)
history = dspy.History(messages=[])
for question in ["Where is the fjord?", "How deep is it?"]:
    outputs = chat(question=question, history=history)
    history.messages.append({"question": question, **outputs})
dspy.inspect_history()
write_result(messages=history.messages)
