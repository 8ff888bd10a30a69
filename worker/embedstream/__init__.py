"""Texts in from Kafka or Redis Streams, checked vectors out."""
