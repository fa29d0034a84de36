"""Programs that Triton's interpreter gets right, and that its compiler would not if they were written plainly."""
