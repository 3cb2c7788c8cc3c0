import json

from agents import Agent, Runner, function_tool
from pydantic import BaseModel

asked = []


class Weather(BaseModel):
    degrees: int


@function_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return "It is 17 degrees."


agent = Agent(name="Forecaster", model="default", tools=[get_weather], output_type=Weather)
result = Runner.run_sync(agent, "What is the weather in Oslo right now?")
print(json.dumps({"asked": asked, "degrees": result.final_output.degrees}))
