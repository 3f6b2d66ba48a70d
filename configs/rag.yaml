# Retrieval-augmented generation on a laptop: a chat model, an embedder and a reranker on one port.
#   shoal plan --config configs/rag.yaml
#   shoal serve --config configs/rag.yaml
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served_model_name: chat
    kv_memory: 1GiB
  - model: sentence-transformers/all-MiniLM-L6-v2
    served_model_name: embedder
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served_model_name: reranker
    # After ten idle minutes it gives its memory back, and the next call wakes it.
    replicas: "0:1"
    autoscaling: {downscale_delay_s: 600}
