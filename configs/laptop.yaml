# A small chat model on a CPU:
#   shoal serve --config configs/laptop.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu

# Leave the rest of the memory to your other programs.
kv_memory: 512MiB
max_model_len: 4096
max_running: 16
