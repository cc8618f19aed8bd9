"""How a process talks to Redis, whatever it keeps there."""
