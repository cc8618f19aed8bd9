"""A node: starts and stops workers on one machine, for the models that Redis defines."""
