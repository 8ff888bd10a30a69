"""What the tables call the worker's contenders."""

REDIS = "embedstream"
KAFKA = "embedstream, Kafka"
INT8 = "embedstream, int8"
FLOAT32 = "embedstream, float32"
LIMIT = "the limit"
FIRST_START = "embedstream, first start"
