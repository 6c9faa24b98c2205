"""The loaded model, whatever runs it, and what it says of photos."""
