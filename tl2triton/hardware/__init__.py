"""Device queries, the table of architectures, and what each Triton version offers."""
