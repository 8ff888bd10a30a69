"""Prompts that do not come from a model's configuration."""


class LiteralPrompt(str):
    """A prompt's own text, which a caller of the engine can give in place of a prompt's name."""
