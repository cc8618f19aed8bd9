"""What every route does with HTTP: bodies, errors, API keys and limits."""
