"""One hard request at a time, beside an ordinary stream and small probes."""
