"""The routes and gRPC messages that embed and rerank."""
