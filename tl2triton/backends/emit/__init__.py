"""What back ends share to write lowered IR: loop axes become tile axes, and branches that vary become masks."""
