"""Redis Streams, and Valkey."""
