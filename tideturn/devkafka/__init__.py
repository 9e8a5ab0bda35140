"""A local Apache Kafka, for the demo, for development and for the tests."""
