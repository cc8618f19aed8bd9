"""What a decoder is, apart from the device that runs it."""
