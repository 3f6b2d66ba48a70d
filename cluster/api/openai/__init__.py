"""OpenAI's completions and chat dialect, with vLLM's extras."""
