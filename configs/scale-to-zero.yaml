# A model that holds a GPU only while it is in use:
#   SHOAL_API_KEY=... shoal serve --config configs/scale-to-zero.yaml
model: Qwen/Qwen2.5-7B-Instruct
device: cuda
host: 0.0.0.0
replicas: "0:2"

autoscaling:
  # The last replica stops after a quarter of an hour with no requests.
  downscale_delay_s: 900

# The next request waits for a replica to start. Cover a new machine, a download and the load,
# and give clients a timeout as long.
replica_wait_s: 1200
