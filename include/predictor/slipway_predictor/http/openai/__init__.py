"""OpenAI's API: a request and an answer for each of chat, completions and responses."""
