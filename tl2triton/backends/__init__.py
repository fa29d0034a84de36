"""From tile IR to lowered IR. No back end imports another."""
