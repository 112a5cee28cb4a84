"""What runs log in files that are not text: TensorBoard's events, and llama-debug's logits."""
