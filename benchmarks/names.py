"""What the tables call the worker's contenders."""

REDIS = "embedstream, Redis"
KAFKA = "embedstream, Kafka"
INT8 = "embedstream, Redis, int8"
TORCH = "embedstream, Redis, torch backend"
LIMIT = "float32 limit"
