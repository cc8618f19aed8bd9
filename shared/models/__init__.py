"""What a model is defined as, the files that define one, and which are being served."""
