"""Model providers. Each is found by the prefix of a model name, such as `openai/`."""
