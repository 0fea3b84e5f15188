"""A custom provider for tests that need no socket."""

from declaim import Capabilities, Reply, Usage


# The cache key of fixtures/replies-v1.sql includes the qualified name of this class.
class Scripted:
    """Returns its steps in order, then repeats the last. A step is a reply's text, a `Reply` or an error to raise."""

    def __init__(self, *steps, **capabilities):
        self.steps = list(steps) or ["ok"]
        self.requests = []
        self._capabilities = Capabilities(**{"instant": True, **capabilities})

    def capabilities(self):
        return self._capabilities

    def chat(self, request):
        self.requests.append(request)
        step = self.steps.pop(0) if len(self.steps) > 1 else self.steps[0]
        if isinstance(step, Exception):
            raise step
        return Reply(step, Usage(10, 5)) if isinstance(step, str) else step
