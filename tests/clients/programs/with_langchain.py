import json

from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Capital(BaseModel):
    """A country's capital."""

    city: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "Rain"


model = ChatOpenAI(model="default")
calls = model.bind_tools([get_weather]).invoke("What is the weather in Oslo right now?").tool_calls
question = "What is the capital of France?"
typed = [model.with_structured_output(Capital, **how).invoke(question) for how in ({}, {"method": "function_calling"})]
print(json.dumps({"calls": calls, "cities": [each.city for each in typed]}))
