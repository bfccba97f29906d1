"""Embeddings and images in a prompt."""
