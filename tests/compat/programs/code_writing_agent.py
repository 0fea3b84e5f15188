"""An agent that writes Python to inspect an input."""

import dspy
from shared_setup import configure_lm, write_result

configure_lm(dspy)
agent = dspy.RLM("log -> line_count: int", max_iters=3)
write_result(line_count=agent(log="started\nstopped\nstarted").line_count)
