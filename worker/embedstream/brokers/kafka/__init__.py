"""Kafka, on aiokafka's connections, protocol, record reader and consumer groups.

Fetching, producing and committing are done here, request by request. aiokafka's own consumer and
producer retry and forget in ways that break the guarantee, as tests/brokers/kafka/test_traps.py shows.

broker      hands out records from its partitions, and follows the group (membership)
partition   one owned partition: cursor -> ledger -> plan -> delivery
delivery    the order of writes and commits, at least once or exactly once (producer, group)
cluster     connections and routing, beneath all of these
"""
