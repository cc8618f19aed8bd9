import asyncio
import sys
from typing import Literal

import agents
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)
client, asked = AsyncOpenAI(base_url=sys.argv[1], api_key="none"), []


@agents.function_tool
def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Gives the weather in a city."""
    asked.append(city)
    return "It is snowing."


async def main():
    for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=60)
        agent = agents.Agent(name="Forecaster", model=kind("smol", client), tools=[weather], model_settings=settings)
        whole = await agents.Runner.run(agent, "What is the weather in Oslo?")
        streamed = agents.Runner.run_streamed(agent, "What is the weather in Oslo?")
        assert [event async for event in streamed.stream_events()]
        assert streamed.final_output == whole.final_output != ""
    assert set(asked) == {"Oslo"}
    assert len(asked) >= 4


asyncio.run(main())
