"""What llama.cpp's converter does to a Hugging Face model, as tables."""
