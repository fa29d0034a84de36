"""The vectoriser: tile IR to lowered IR. Loop axes become tile axes, and branches that vary become masks."""
