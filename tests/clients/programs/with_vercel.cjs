const { openai } = require("@ai-sdk/openai");
const { Output, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const asked = [];
const weather = tool({
  description: "Get the current weather at a place.",
  inputSchema: z.object({ place: z.object({ city: z.string(), country: z.string() }) }),
  execute: ({ place }) => asked.push(place.city) && "It is 17 degrees.",
});

streamText({
  model: openai("default"),
  prompt: "What is the weather in Oslo, Norway right now?",
  tools: { get_weather: weather },
  output: Output.object({ schema: z.object({ degrees: z.number().int() }) }),
  stopWhen: stepCountIs(4),
}).output.then(({ degrees }) => console.log(JSON.stringify({ asked, degrees })));
