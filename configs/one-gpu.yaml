# A 7B model on one GPU of 24 GB or more, open to the network:
#   SHOAL_API_KEY=... shoal serve --config configs/one-gpu.yaml
model: Qwen/Qwen2.5-7B-Instruct
served_model_name: chat
device: cuda
host: 0.0.0.0

# Weights, activations and the KV pool together. Lower it if the GPU has other users.
memory_fraction: 0.9
max_model_len: 16384

# For requests that set no limit of their own.
generation_defaults:
  max_new_tokens: 2048
