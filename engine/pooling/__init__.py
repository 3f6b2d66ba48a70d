"""Embeddings and reranking: texts that give one vector each, and no tokens."""
