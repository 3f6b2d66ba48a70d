# A 70B model split over four GPUs of 80 GB. It is gated, so accept its terms on the Hub first:
#   HF_TOKEN=... SHOAL_API_KEY=... shoal serve --config configs/70b-four-gpus.yaml
model: meta-llama/Llama-3.3-70B-Instruct
device: cuda
dtype: bfloat16
host: 0.0.0.0

# Each rank holds a quarter of the weights and two of the eight KV heads.
tensor_parallel: 4
# Keep them on one machine, where the links between GPUs are fast.
ranks_per_node: 4
max_model_len: 32768

# Long answers get five minutes to finish when the server stops.
drain_timeout_s: 300
