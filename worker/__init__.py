"""Running a model: loading, sharding, kernels, ranks and the in-process `LLM`."""
