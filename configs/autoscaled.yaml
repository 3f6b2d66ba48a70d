# Two to eight replicas of one GPU each, on a Ray cluster:
#   SHOAL_API_KEY=... shoal serve --config configs/autoscaled.yaml --ray-address auto
model: Qwen/Qwen2.5-7B-Instruct
device: cuda
host: 0.0.0.0
replicas: "2:8"
gateways: 2

autoscaling:
  # Add replicas when requests hold or wait for more than this share of the KV blocks,
  target_utilization: 0.7
  # or wait longer than this for their first step.
  target_queue_delay_s: 2
  upscale_delay_s: 15
  # A replica takes minutes to come back, so keep spare ones through a lull.
  downscale_delay_s: 600
