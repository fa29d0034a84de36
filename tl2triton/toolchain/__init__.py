"""From a generated module's text to a binary."""
