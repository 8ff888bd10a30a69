"""The Kafka and Redis brokers, which move bytes and provide the delivery guarantee.

Nothing in this package knows about models. Each broker implements three interfaces: `Broker` for the worker,
`Admin` for the command-line tools, and `Feed` for sinks.
"""

from embedstream.brokers.admin import Admin, Backlog
from embedstream.brokers.base import Broker
from embedstream.brokers.feed import Feed
from embedstream.brokers.in_flight import InFlight
from embedstream.config.parts import ConnectionSettings, StreamSettings


def make_broker(connection: ConnectionSettings, stream: StreamSettings, in_flight: InFlight) -> Broker:
    if connection.broker_kind == "kafka":
        from embedstream.brokers.kafka.broker import KafkaBroker

        return KafkaBroker(connection, stream, in_flight)
    from embedstream.brokers.redis.broker import RedisBroker

    return RedisBroker(connection, stream, in_flight)


def make_admin(connection: ConnectionSettings, stream: StreamSettings) -> Admin:
    if connection.broker_kind == "kafka":
        from embedstream.brokers.kafka.admin import KafkaAdmin

        return KafkaAdmin(connection, stream)
    from embedstream.brokers.redis.admin import RedisAdmin

    return RedisAdmin(connection, stream)


def make_backlog(connection: ConnectionSettings, output: str) -> Backlog:
    """The backlog has connections of its own, so its requests never delay those of a worker or a sink."""
    if connection.broker_kind == "kafka":
        from embedstream.brokers.kafka.admin import RETRY_SECONDS
        from embedstream.brokers.kafka.backlog import KafkaBacklog
        from embedstream.brokers.kafka.options import make_cluster

        return KafkaBacklog(make_cluster(connection, RETRY_SECONDS), output)
    from embedstream.brokers.redis.backlog import RedisBacklog
    from embedstream.brokers.redis.client import Client

    return RedisBacklog(Client(connection, output), output)


def make_feed(
    connection: ConnectionSettings, output: str, group: str, worker_group: str | None = None
) -> Feed:
    """`group` is the sink's own group.

    `worker_group` is the workers' group, whose commits hold the manifest on Kafka.
    """
    if connection.broker_kind == "kafka":
        from embedstream.brokers.kafka.feed import KafkaFeed

        return KafkaFeed(connection, output, group, worker_group)
    from embedstream.brokers.redis.feed import RedisFeed

    return RedisFeed(connection, output, group)
