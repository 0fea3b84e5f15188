"""Text embeddings from a hosted model, the embedded runtime or a function."""
