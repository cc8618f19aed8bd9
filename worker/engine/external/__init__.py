"""The external engine: another program runs the model, and is fed token ids over HTTP."""
