"""Random programs, valid and damaged, judged by the reference evaluator. Run many with `python -m tests.fuzz`."""
