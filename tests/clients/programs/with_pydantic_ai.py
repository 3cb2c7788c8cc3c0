import json

from pydantic import BaseModel
from pydantic_ai import Agent


class Place(BaseModel):
    city: str
    country: str


class Weather(BaseModel):
    degrees: int


asked = []
agent = Agent("openai:default", output_type=Weather)


@agent.tool_plain
def get_weather(place: Place, in_celsius: bool = True) -> str:
    """Get the current weather at a place."""
    asked.append(place.city)
    return "It is 17 degrees."


result = agent.run_sync("What is the weather in Oslo, Norway right now?")
print(json.dumps({"asked": asked, "degrees": result.output.degrees}))
