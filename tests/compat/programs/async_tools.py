"""Call an async tool directly, from sync code, and from an agent."""

import asyncio

import dspy
from shared_setup import configure_lm, write_result

configure_lm(dspy)
arguments = []


async def double(number: int) -> int:
    """Double a number."""
    await asyncio.sleep(0)
    arguments.append(number)
    return 2 * number


class Solver(dspy.Module):
    def __init__(self):
        self.agent = dspy.ReAct("question -> total: int", tools=[double])

    async def aforward(self, question):
        return await self.agent.acall(question=question)


tool = dspy.Tool(double)
with dspy.context(allow_tool_async_sync_conversion=True):
    sync_value = tool(number=2)
result = dspy.syncify(Solver())(question="Double 21.")
write_result(
    tool_values=[asyncio.run(tool.acall(number=1)), sync_value],
    arguments=arguments,
    total=result.total,
)
