"""Questions that the passes ask about tile IR."""
