"""Real brokers that can be made to fail. Workers reach them through proxies, and tests directly."""

import contextlib
import shutil
import threading

from confluent_kafka import KafkaException

from tests.support.kafka_cluster import KafkaCluster, require
from tests.support.kafka_outside import KafkaOutside
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisOutside, RedisServer

PARTITIONS = 4


class RedisStage:
    name = "Redis"
    nodes = 1
    session_timeout = 1.5

    def __init__(self, stack):
        self._server = stack.enter_context(RedisServer())
        self.proxies = [stack.enter_context(Proxy(self._server.port))]
        self.url = f"redis://127.0.0.1:{self.proxies[0].port}"
        self.outside = RedisOutside(self._server.url)
        # A Redis client cannot tell whether a send that broke was taken, so the server never dies under one.
        self._up = threading.Lock()

    def send(self, name, messages):
        with self._up:
            self.outside.send(name, messages)

    @contextlib.contextmanager
    def down(self, node, *, clean=False):
        with self._up:
            self._server.kill()
            yield
            self._server.start()

    def frozen(self, node):
        return self._server.frozen()


class KafkaStage:
    session_timeout = 3

    def __init__(self, stack, folder, nodes):
        require("java", "mvn")
        self.name = "Kafka" if nodes == 1 else f"Kafka, {nodes} nodes"
        self.nodes = nodes
        self.cluster = KafkaCluster(folder, nodes)
        self.proxies = [stack.enter_context(Proxy(port)) for port in self.cluster.ports["PROXIED"]]
        self.url = self.cluster.advertise([proxy.port for proxy in self.proxies])
        stack.callback(shutil.rmtree, folder)
        stack.enter_context(self.cluster)
        self.outside = KafkaOutside(self.cluster.servers)
        self.send = self.outside.send

    def leader(self, topic, partition):
        """None while there is none, or the cluster does not say."""
        with contextlib.suppress(KafkaException, KeyError):
            node = self.outside.admin.list_topics(topic, timeout=2).topics[topic].partitions[partition].leader
            return None if node < 0 else node

    @contextlib.contextmanager
    def down(self, node, *, clean=False):
        (self.cluster.stop if clean else self.cluster.kill)(node)
        yield
        self.cluster.start(node)

    @contextlib.contextmanager
    def frozen(self, node):
        self.cluster.pause(node)
        try:
            yield
        finally:
            self.cluster.resume(node)
        self.cluster.wait_until_ready()
