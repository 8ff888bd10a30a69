"""What would stop a worker on this server. Changes nothing."""

import json

from embedstream.brokers.admin import Finding
from embedstream.brokers.redis import scripts
from embedstream.brokers.redis.documents import Documents
from embedstream.brokers.redis.link import Link, Refused
from embedstream.settings import Settings

_SUBCOMMANDED = ("XGROUP", "XINFO")


async def inspect(link: Link, settings: Settings) -> list[Finding]:
    findings = [await _server(link)]
    for subject, look in (("topics", _keys), ("permissions", _permissions)):
        try:
            findings.append(await look(link, settings))
        except Refused as error:
            findings.append(Finding(subject, False, str(error)))
    return findings


async def server_facts(link: Link, *sections: str) -> dict[str, str]:
    """INFO's lines, or none: many users are not allowed it."""
    try:
        text = (await link.call("INFO", *sections)).decode(errors="replace")
    except Refused:
        return {}
    return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)


async def eviction_risk(link: Link) -> str | None:
    facts = await server_facts(link, "memory")
    policy = facts.get("maxmemory_policy", "")
    if policy.startswith("allkeys") and facts.get("maxmemory") != "0":
        return f"maxmemory-policy is {policy}, which can evict a whole stream; set it to noeviction"
    return None


async def _server(link: Link) -> Finding:
    if link.is_replica:
        return Finding("broker", False, f"{link.name} is a read-only replica. Point --broker at the primary.")
    notes = [link.name.replace("Redis", link.server, 1)]
    if (await server_facts(link, "persistence")).get("aof_enabled") == "0":
        notes.append("appendonly is off, so a crash of the server loses recent entries")
    if risk := await eviction_risk(link):
        notes.append(risk)
    return Finding("broker", True, "; ".join(notes))


async def _keys(link: Link, settings: Settings) -> Finding:
    wanted = [
        (settings.input, "stream", "--input"),
        (settings.output, "stream", "--output"),
        (settings.dead_letter, "stream", "--dead-letter"),
    ]
    if settings.track_documents:
        wanted.append((Documents(settings).key, "hash", "--output"))
    notes = []
    for key, kind, flag in wanted:
        try:
            found = (await link.call("TYPE", key)).decode()
        except Refused as error:
            return Finding("topics", False, f"The key {key} cannot be looked at. {error}")
        if found not in (kind, "none"):
            cause = f"The key {key} holds a {found}, not a {kind} (WRONGTYPE)."
            return Finding("topics", False, f"{cause} Remove it, or choose another {flag}.")
        notes.append(f"{key} will be created" if found == "none" else f"{key} exists")
    return Finding("topics", True, ", ".join(notes))


async def _permissions(link: Link, settings: Settings) -> Finding:
    commands = _commands(settings)
    arguments = ["", "", *(json.dumps(command) for _, command in commands)]
    missing: dict[str, list[str]] = {}
    for index in await link.run(scripts.DENIED, [], arguments):
        key, command = commands[index]
        name = "|".join(command[: 2 if command[0] in _SUBCOMMANDED else 1])
        missing.setdefault(key, []).append(name)
    if not missing:
        return Finding("permissions", True, "this user may run every command that the worker needs")
    listed = "; ".join(f"{', '.join(names)} on {key}" for key, names in missing.items())
    cause = f"This user of {link.name} may not run {listed} (NOPERM)."
    return Finding("permissions", False, f"{cause} Grant that with ACL SETUSER.")


def _commands(settings: Settings) -> list[tuple[str, list[str]]]:
    """An example of each command that a worker sends, with its key."""
    on_every_key = ["TYPE KEY", "EVALSHA sha 1 KEY", "EVAL script 1 KEY"]
    on_input = [
        "XREAD STREAMS KEY 0",
        "XREADGROUP GROUP group consumer STREAMS KEY >",
        "XACK KEY group 0",
        "XCLAIM KEY group consumer 0 0",
        "XPENDING KEY group",
        "XRANGE KEY - +",
        "XLEN KEY",
        "XINFO STREAM KEY",
        "XINFO GROUPS KEY",
        "XINFO CONSUMERS KEY group",
        "XGROUP CREATE KEY group 0",
        "XGROUP SETID KEY group 0",
        "XGROUP DELCONSUMER KEY group consumer",
        *(["XTRIM KEY MINID 0"] if settings.trim else []),
    ]
    add = ["XADD KEY * id 0"]
    by_key = {settings.input: on_input, settings.output: add, settings.dead_letter: add}
    if settings.track_documents:
        by_key[Documents(settings).key] = ["HGET KEY id", "HMGET KEY id", "HSET KEY id 0", "HINCRBY KEY id 1"]
    return [
        (key, [key if word == "KEY" else word for word in example.split()])
        for key, examples in by_key.items()
        for example in [*on_every_key, *examples]
    ]
