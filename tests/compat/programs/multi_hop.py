"""Search twice with notes in between, bootstrap demos, and reload the saved state."""

import dspy
from dspy.evaluate.metrics import answer_passage_match
from dspy.teleprompt import BootstrapFewShotWithRandomSearch
from shared_setup import configure_lm, write_result

configure_lm(dspy)
dspy.settings.configure(num_threads=2, max_errors=3)


class Hop(dspy.Module):
    def __init__(self, hop_count=2):
        self.hop_count = hop_count
        self.write_query = dspy.ChainOfThought("claim, notes -> query")
        self.take_notes = dspy.ChainOfThought("claim, notes, context -> new_notes: list[str]")

    def forward(self, claim):
        notes = []
        passages = []
        for _ in range(self.hop_count):
            query = self.write_query(claim=claim, notes=notes).query
            context = {query: f"The {query} lies in Norway."}
            passages.extend(context.values())
            notes.extend(self.take_notes(claim=claim, notes=notes, context=context).new_notes)
        return dspy.Prediction(notes=notes, context=passages)


rows = [dspy.Example(claim=f"Claim {index}", answer="Norway").with_inputs("claim") for index in range(3)]
optimizer = BootstrapFewShotWithRandomSearch(answer_passage_match, max_bootstrapped_demos=1, num_candidate_programs=1)
optimized = optimizer.compile(Hop(), trainset=rows[:2], valset=rows[2:])
optimized.save("hop.json")
loaded = Hop()
loaded.load("hop.json")
best = optimized.candidate_programs[0]
write_result(notes=loaded(claim="Claim 9").notes, score=best["score"], program_type=type(best["program"]).__name__)
