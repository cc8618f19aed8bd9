"""A GGUF file, presented as a transformers checkpoint whose weights stay as the file quantised them."""
