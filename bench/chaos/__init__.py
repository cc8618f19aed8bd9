"""The chaos run: thousands of streams under seeded faults, each compared with its undisturbed twin."""
