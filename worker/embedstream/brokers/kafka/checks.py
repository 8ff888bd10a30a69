"""Would `run` start, and go on? Nothing here changes anything."""

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from aiokafka.protocol.transaction import EndTxnRequest

from embedstream.brokers.admin import Finding
from embedstream.brokers.kafka.cluster import TRANSACTION, Cluster
from embedstream.brokers.kafka.delivery import transactional_id
from embedstream.brokers.kafka.faults import Code, Patience
from embedstream.brokers.kafka.group import Generation, Group, NotOwner
from embedstream.brokers.kafka.state import check_state_writer
from embedstream.brokers.kafka.topics import (
    BROKER_DEFAULT,
    Topics,
    check_state_topic,
    state_topic,
    written_topics,
)
from embedstream.errors import BrokerError, EmbedstreamError
from embedstream.settings import Settings

_OPERATION_BITS = {"Read": 3, "Write": 4, "Describe": 8}


class Checks:
    def __init__(self, settings: Settings, cluster: Cluster, patience: Patience) -> None:
        self._settings = settings
        self._cluster = cluster
        self._patience = patience

    async def run(self) -> list[Finding]:
        broker = await _finding("broker", self._broker)
        if not broker.ok:
            return [broker]
        return [
            broker,
            await _finding("topics", self._topics),
            await _finding("permissions", self._permissions),
        ]

    async def _broker(self) -> str:
        await self._cluster.connect()
        settings = self._settings
        return f"{settings.broker_address}, {len(self._cluster.nodes)} node(s), {settings.security_protocol}"

    async def _topics(self) -> str:
        settings, topics = self._settings, Topics(self._cluster, self._patience)
        source = await topics.find(settings.input)
        said = []
        for name, config in {settings.input: {}, **written_topics(settings)}.items():
            topic = await topics.find(name)
            if topic is None:
                await topics.create(
                    name, source.partitions if source else BROKER_DEFAULT, config, dry_run=True
                )
                said.append(f"{name} will be created")
                continue
            said.append(f"{name} has {topic.partitions} partition(s)")
            if settings.track_documents and name == state_topic(settings):
                check_state_topic(topic, source or topic)
                await check_state_writer(self._cluster, self._patience, topic, settings)
        return "; ".join(said)

    async def _permissions(self) -> str:
        settings = self._settings
        needs = {settings.input: ["Describe", "Read"]}
        needs |= {name: ["Describe", "Write"] for name in written_topics(settings)}
        if settings.track_documents:
            needs[state_topic(settings)].append("Read")
        found = await self._patience.persist(partial(self._cluster.metadata, list(needs), permissions=True))
        lacking = []
        for name, operations in needs.items():
            allowed = 0 if found[name].error == Code.TOPIC_AUTHORIZATION_FAILED else found[name].operations
            denied = [
                each for each in operations if allowed >= 0 and not allowed >> _OPERATION_BITS[each] & 1
            ]
            if denied and found[name].error in (0, Code.TOPIC_AUTHORIZATION_FAILED):
                lacking.append(f"{' and '.join(denied)} on the topic {name}")
        group = Group(self._cluster, settings.group, settings.input)
        if not await self._allowed(partial(self._try_group, group)):
            lacking.append(f"Read on the group {group.name}")
        if settings.exactly_once and not await self._allowed(partial(self._try_transaction, group)):
            lacking.append(f"Write on transactional ids that begin with {group.name}/")
        if lacking:
            raise BrokerError(f"This user lacks {'; '.join(lacking)}. Grant that with kafka-acls.sh.")
        transactions = ", transactions" if settings.exactly_once else ""
        return f"enough for the topics that exist{transactions} and the group {group.name}"

    async def _allowed(self, probe: Callable[[], Awaitable[None]]) -> bool:
        async def attempt() -> bool:
            try:
                await probe()
            except BrokerError:
                return False
            return True

        return await self._patience.persist(attempt)

    async def _try_group(self, group: Group) -> None:
        """Kafka checks permission first, and only then finds that there is no such member."""
        with contextlib.suppress(NotOwner):
            await group.confirm(Generation(0, "embedstream-check"))

    async def _try_transaction(self, group: Group) -> None:
        """Likewise, and no producer has this id. Starting one would fence a running worker."""
        name = transactional_id(group, 0)
        answer = await self._cluster.ask_coordinator(TRANSACTION, name, EndTxnRequest(name, -1, 0, False))
        if answer.error_code == Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            self._cluster.check(answer.error_code, f"use the transactional id {name}")


async def _finding(subject: str, look: Callable[[], Awaitable[str]]) -> Finding:
    try:
        return Finding(subject, True, await look())
    except EmbedstreamError as error:
        return Finding(subject, False, str(error))
