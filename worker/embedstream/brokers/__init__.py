"""Bytes in and out, with the delivery guarantee. Knows no model."""

from embedstream.brokers.admin import Admin
from embedstream.brokers.base import Broker, Listener
from embedstream.brokers.in_flight import InFlight
from embedstream.settings import Settings


def make_broker(settings: Settings, in_flight: InFlight, listener: Listener) -> Broker:
    if settings.broker_kind == "kafka":
        from embedstream.brokers.kafka.broker import KafkaBroker

        return KafkaBroker(settings, in_flight, listener)
    from embedstream.brokers.redis.broker import RedisBroker

    return RedisBroker(settings, in_flight, listener)


def make_admin(settings: Settings) -> Admin:
    if settings.broker_kind == "kafka":
        from embedstream.brokers.kafka.admin import KafkaAdmin

        return KafkaAdmin(settings)
    from embedstream.brokers.redis.admin import RedisAdmin

    return RedisAdmin(settings)
