"""The stock engine, for any model that transformers can generate with."""
