"""TPU embeddings: tables looked up and trained beside the model, which sees only their activations."""
