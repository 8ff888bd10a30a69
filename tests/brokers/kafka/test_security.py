"""One real node with TLS, mutual TLS, SASL and ACLs."""

import asyncio
import logging
import time

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest
from confluent_kafka import admin as confluent_admin

from embedstream.brokers import make_backlog
from embedstream.brokers.kafka.admin import KafkaAdmin
from embedstream.config.parts import broker_parts
from embedstream.errors import BadMessage, BrokerError, Reason, SettingsError
from embedstream.messages.records import Outcome
from tests.support.kafka_driver import KafkaEnv, chunked, counted, texts
from tests.support.kafka_outside import KafkaOutside
from tests.support.kafka_secured import LISTENERS, MECHANISMS, PASSWORD, WRONG
from tests.support.outside import Message

pytestmark = pytest.mark.xdist_group("secured")


@pytest.fixture
def cluster(secured):
    return secured


@pytest.fixture
async def kafka(cluster, names):
    made = KafkaEnv(KafkaOutside(cluster.servers), names)
    yield made
    await made.close()


def through(cluster, listener, **changes):
    """Settings that work on this listener, but for the changes. A file is named within the node's folder."""
    protocol = LISTENERS.get(listener, "PLAINTEXT")
    settings = {"broker": f"kafka://{cluster.servers_of(listener)}", "security_protocol": protocol}
    if protocol.endswith("SSL"):
        settings["ssl_ca_location"] = "ca.pem"
    if protocol.startswith("SASL"):
        settings |= {"username": "admin", "password": PASSWORD}
    if listener == "MUTUAL":
        settings |= {"ssl_certificate_location": "client.crt", "ssl_key_location": "client.key"}
        settings["ssl_key_password"] = PASSWORD
    return {
        name: str(cluster.folder / value) if value and name.endswith("location") else value
        for name, value in (settings | changes).items()
    }


@pytest.mark.parametrize(
    ("listener", "mechanism"),
    [("TLS", "PLAIN"), ("MUTUAL", "PLAIN"), ("SASL", "PLAIN"), *[("SASLTLS", each) for each in MECHANISMS]],
)
async def test_each_secured_set_up_works_and_logs_no_secret_and_no_text(
    kafka, cluster, caplog, listener, mechanism
):
    caplog.set_level(logging.DEBUG)
    kafka.send(texts(3))
    await kafka.start(delivery="exactly-once", **through(cluster, listener, sasl_mechanism=mechanism))
    assert len(await kafka.read(3)) == 3
    assert "Assigned" in caplog.text
    assert PASSWORD not in caplog.text
    assert "text 1" not in caplog.text


NO_LOGIN = {"username": None, "password": None}


@pytest.mark.parametrize(
    ("listener", "changes", "said"),
    [
        ("TLS", {"ssl_ca_location": "stranger-ca.pem"}, "not trusted.*--ssl-ca-location"),
        ("TLS", {"ssl_ca_location": None}, "not trusted"),
        ("TLS", {"ssl_ca_location": None, "security_protocol": "PLAINTEXT"}, "--security-protocol"),
        ("DIRECT", {"security_protocol": "SSL"}, "--security-protocol"),
        ("MUTUAL", {"ssl_certificate_location": None, "ssl_key_location": None}, "client certificate"),
        (
            "MUTUAL",
            {"ssl_certificate_location": "stranger.pem", "ssl_key_location": None},
            "client certificate",
        ),
        ("MUTUAL", {"ssl_key_password": WRONG}, "--ssl-key-password"),
        ("MUTUAL", {"ssl_key_password": None}, "--ssl-key-password"),
        *[
            ("SASLTLS", {"sasl_mechanism": each, "password": WRONG}, "refused the login")
            for each in MECHANISMS
        ],
        ("SASL", {"password": WRONG}, "refused the login"),
        ("SASL", {"sasl_mechanism": "SCRAM-SHA-256"}, "does not offer this --sasl-mechanism"),
        ("SASL", {"security_protocol": "PLAINTEXT", **NO_LOGIN}, "--security-protocol"),
        (
            "DIRECT",
            {"security_protocol": "SASL_PLAINTEXT", "username": "a", "password": WRONG},
            "expects no SASL",
        ),
    ],
)
async def test_wrong_credentials_are_named_and_not_shown(kafka, cluster, listener, changes, said):
    with pytest.raises((BrokerError, SettingsError), match=said) as raised:
        await kafka.start(**through(cluster, listener, **changes))
    assert WRONG not in str(raised.value)
    assert PASSWORD not in str(raised.value)


async def test_a_host_name_that_the_certificate_lacks_is_refused_unless_that_check_is_off(kafka, cluster):
    settings = through(cluster, "TLS", broker=f"kafka://localhost:{cluster.ports['TLS'][0]}")
    with pytest.raises(BrokerError, match=r"not trusted.*localhost"):
        await kafka.start(**settings)
    driver = await kafka.start(kafka_option=("ssl.endpoint.identification.algorithm=none",), **settings)
    assert driver.broker.ready


async def test_a_login_that_expires_drops_aiokafkas_connection_and_ours_are_retired_in_time(kafka, cluster):
    driver = await kafka.start(delivery="exactly-once", **through(cluster, "BRIEF"))
    login = {
        "security_protocol": "SASL_PLAINTEXT",
        "sasl_plain_username": "admin",
        "sasl_plain_password": PASSWORD,
    }
    async with AIOKafkaConsumer(bootstrap_servers=cluster.servers_of("BRIEF"), **login) as theirs:
        await driver.until(lambda: driver.owned)
        errors, sent = counted("broker_errors"), 0
        with pytest.raises(KafkaConnectionError):  # noqa: PT012
            while True:
                await theirs._client.send(0, MetadataRequest([]))
                await asyncio.sleep(0.05)
    until = time.monotonic() + 2.5
    while time.monotonic() < until:
        kafka.send(texts(1, start=sent))
        await driver.commits(sent := sent + 1)
    assert counted("broker_errors") == errors
    await driver.stop()
    assert [each.key for each in await kafka.read(sent)] == [each.key for each in texts(sent)]


def documented_grants(names):
    topics = {"output": names.output, "letters": names.dead_letter, "state": f"{names.output}.state"}
    return {
        "read input": ("TOPIC", names.input, "READ"),
        "read output": ("TOPIC", names.output, "READ"),
        "read state": ("TOPIC", topics["state"], "READ"),
        **{f"write {role}": ("TOPIC", name, "WRITE") for role, name in topics.items()},
        **{f"configs {role}": ("TOPIC", name, "DESCRIBE_CONFIGS") for role, name in topics.items()},
        **{f"create {role}": ("TOPIC", name, "CREATE") for role, name in topics.items()},
        "group": ("GROUP", names.group, "READ"),
        "transactions": ("TRANSACTIONAL_ID", f"{names.group}/", "WRITE"),
    }


def grant(kafka, grants):
    bindings = [
        confluent_admin.AclBinding(
            kind, name, "PREFIXED" if name.endswith("/") else "LITERAL", "User:limited", "*", may, "ALLOW"
        )
        for kind, name, may in grants
    ]
    for future in kafka.outside.admin.create_acls(bindings).values():
        future.result()


async def run_as_limited(kafka, settings):
    """A document and a dead letter, from start to commit."""
    kafka.send([Message(b"d", b"2"), Message(None, b"bad")])
    fault = BadMessage(Reason.MALFORMED, "No.")
    driver = await kafka.start(
        lambda each: chunked(each) if each.key else Outcome.dead_letter(each, fault), **settings
    )
    await driver.commits(2)
    return driver


async def failed_checks(kafka, settings):
    admin = KafkaAdmin(*broker_parts(kafka.settings(**settings)))
    findings = await admin.check()
    await admin.close()
    return " ".join(each.detail for each in findings if not each.ok)


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
async def test_the_documented_permissions_are_enough(kafka, cluster, delivery):
    settings = through(cluster, "SASL", username="limited", track_documents=True, delivery=delivery)
    grant(kafka, documented_grants(kafka.names).values())
    kafka.create()
    assert await failed_checks(kafka, settings) == ""
    driver = await run_as_limited(kafka, settings)
    await kafka.read(2)
    assert await driver.broker.latest_output() == b"2"


async def test_a_sink_that_may_only_describe_the_input_sees_that_input_waits(kafka, cluster):
    name, group = kafka.names.input, kafka.names.group
    grant(kafka, [("TOPIC", name, "DESCRIBE"), ("GROUP", group, "DESCRIBE")])
    kafka.create()
    kafka.send(texts(1))
    connection, _ = broker_parts(kafka.settings(**through(cluster, "SASL", username="limited")))
    backlog = make_backlog(connection, kafka.names.output)
    assert [each.timestamp_ms for each in await backlog.in_input(name, group)] == [0]
    await backlog.close()


async def test_forwarding_without_permission_stops_until_it_is_granted(kafka, cluster, workers):
    settings = through(cluster, "SASL", username="limited", track_documents=True, include_text=True)
    grant(kafka, documented_grants(kafka.names).values())
    kafka.create()
    workers.send([("d", {"text": "the fox"}, 1)])
    await workers.drain(**settings)
    kafka.outside.grow(kafka.names.input, 2)
    workers.send([("d", {"text": "the dog"}, 2, 1)])
    assert f"Read on the topic {workers.forward}" in await failed_checks(kafka, settings)
    with pytest.raises(BrokerError, match=f"needs Read, Write and DescribeConfigs on {workers.forward}"):
        await workers.drain(**settings)
    await workers.stop()
    grant(kafka, [("TOPIC", workers.forward, may) for may in ("READ", "WRITE", "DESCRIBE_CONFIGS", "CREATE")])
    assert await failed_checks(kafka, settings) == ""
    await workers.drain(**settings)
    assert await workers.texts() == {"d": "the dog"}


async def test_a_worker_that_may_not_keep_tombstones_for_longer_says_how_to(kafka, cluster, caplog):
    grant(kafka, documented_grants(kafka.names).values())
    kafka.create()
    kafka.outside.create(kafka.names.output, config={"cleanup.policy": "compact"})
    await run_as_limited(kafka, through(cluster, "SASL", username="limited", track_documents=True))
    assert f"--topic {kafka.names.output} --add-config delete.retention.ms=31622400000" in caplog.text


@pytest.mark.parametrize(
    ("withheld", "by_check", "by_run"),
    [
        ("read input", "Describe and Read on the topic {input}", "topic {input} .TOPIC_AUTH"),
        ("write output", "Write on the topic {output}", "write to the topic {output} .TOPIC_AUTH"),
        ("write letters", "Write on the topic {output}.dlq", "topic {output}.dlq .TOPIC_AUTH"),
        ("read state", "Read on the topic {output}.state", "read the topic {output}.state"),
        ("configs state", "Grant DescribeConfigs", "{output}.state must be compact-only"),
        ("group", "Read on the group", "group embedstream.{output}.*GROUP_AUTH"),
        ("transactions", "Write on transactional ids", "transactional id embedstream.{output}/{input}/0"),
        ("create letters", "{output}.dlq does not exist", "{output}.dlq does not exist.*retention.ms=-1"),
    ],
)
async def test_a_missing_permission_is_found_by_check_and_stops_run_by_name(
    kafka, cluster, withheld, by_check, by_run
):
    settings = through(cluster, "SASL", username="limited", track_documents=True)
    grants, names = documented_grants(kafka.names), vars(kafka.names)
    grant(kafka, [each for name, each in grants.items() if name != withheld])
    kafka.create()
    if not withheld.startswith("create"):
        kafka.outside.create(kafka.names.output)
        kafka.outside.create(kafka.names.dead_letter)
        kafka.outside.create(f"{kafka.names.output}.state", config={"cleanup.policy": "compact"})
        kafka.outside.send(f"{kafka.names.output}.state", [Message(b"gone", None)])
    assert by_check.format(**names) in await failed_checks(kafka, settings)
    with pytest.raises(BrokerError, match=by_run.format(**names)):
        await run_as_limited(kafka, settings)
    assert kafka.offsets()[0] <= 0
    assert kafka.outside.read(kafka.names.dead_letter) == []


async def test_a_refusal_to_read_offsets_is_not_taken_for_having_none(kafka, cluster):
    """aiokafka ignores an error of the whole answer, such as this refusal or a loading coordinator."""
    settings = through(cluster, "SASL", username="limited")
    kafka.send(texts(4))
    first = await kafka.start()
    await first.commits(4)
    await first.stop()
    login = {
        "security_protocol": "SASL_PLAINTEXT",
        "sasl_plain_username": "limited",
        "sasl_plain_password": PASSWORD,
    }
    async with AIOKafkaConsumer(
        bootstrap_servers=cluster.servers_of("SASL"), group_id=kafka.names.group, **login
    ) as theirs:
        theirs._coordinator.coordinator_id = 0
        assert await theirs.committed(TopicPartition(kafka.names.input, 0)) is None
    admin = KafkaAdmin(*broker_parts(kafka.settings(**settings)))
    await admin.connect()
    admin._cluster._coordinators[0, kafka.names.group] = 0
    with pytest.raises(BrokerError, match="read the offsets of the group"):
        await admin._group.committed([0], stable=True)
    await admin.close()
