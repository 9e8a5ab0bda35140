"""Keeping a partition's state in Kafka: checkpoints, and the log of its store."""
