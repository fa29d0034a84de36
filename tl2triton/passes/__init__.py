"""The passes from tile IR to tile IR. Each back end lists those that it runs."""
