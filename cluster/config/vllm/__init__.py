"""vLLM's spellings of settings, on a command line or in a YAML file."""
