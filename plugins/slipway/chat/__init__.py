"""Messages, the protocol that carries them, and the templates that turn them into prompts."""
