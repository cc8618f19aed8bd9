"""Fill-in-the-middle, as Mistral's and llama.cpp's clients ask for it."""
