"""From embeddings or scores to figures and comparisons."""
