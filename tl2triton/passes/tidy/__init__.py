"""Makes lowered code read as if a person wrote it."""
