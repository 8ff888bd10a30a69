"""What a program can see of `sink`, `search` and `serve`. The same code looks at a release and at today's."""

import httpx

from tests.release.stories import SMALL_VECTORS, TIDES, Names, delete, document, drain
from tests.release.surface import metrics, shape
from tests.support.worker import free_port

PROBES = ("/metrics", "/healthz", "/readyz")
KEY = "the-key"
REQUESTS = {
    "floats": ("/v1/embeddings", {"input": [TIDES], "model": "any", "prompt_name": "query", "dimensions": 8}),
    "base64": ("/v1/embeddings", {"input": TIDES, "encoding_format": "base64"}),
    "token ids": ("/v1/embeddings", {"input": [[1, 2]]}),
    "vectors": ("/embed", {"inputs": [TIDES], "prompt_name": "query", "truncate": True, "normalize": True}),
    "too long": ("/embed", {"inputs": "word " * 300, "truncate": False}),
    "too many": ("/embed", {"inputs": ["a"] * 2049}),
    "hits": ("/search", {"query": TIDES, "top": 1, "where": {"lang": "en"}, "prompt_name": "query"}),
    "an unknown field": ("/search", {"query": TIDES, "filter": {}}),
}


def observe(run, outside, store, start_worker, folder):
    """The settings come from a flag, a variable, a secret file and a TOML file."""
    names = Names.fresh()
    outside.send(names.input, [document("tides", TIDES, metadata={"lang": "en"}), delete("gone")])
    drain(start_worker, outside, names, *SMALL_VECTORS, "--include-text")
    config, port = folder / "settings.toml", free_port()
    config.write_text(f'collection = "{store.collection}"\nhost = "127.0.0.1"\nport = {port}\ncores = 1')
    (folder / "key").write_text(f"{KEY}\n")
    env = {"EMBEDSTREAM_STORE": store.url, "EMBEDSTREAM_API_KEY_FILE": str(folder / "key")}

    def search(*flags):
        return run("search", TIDES, "--config", config, "--dtype", "float32", *flags, env=env)

    exits = {"search, before a sink has run": search("--dimensions", 8).status}
    flags = ["--broker", outside.url, "--output", names.output, "--config", config]
    sink = start_worker(*flags, command="sink", env=env, metrics=True)
    sink.until(lambda: sink.metric("embedstream_messages_total") == 2 and sink.get("/readyz")[0] == 200)
    found = {"sink": _service(sink), "search": shape(search("--dimensions", 8, "--json").json)}
    exits["search, with another fingerprint"] = search("--dimensions", 16).status
    found["status"] = shape(
        run("status", "--json", "--interval", "0.01", *names.flags(outside)).json[0]["sinks"]
    )

    server = start_worker("--config", config, *SMALL_VECTORS, command="serve", env=env)
    server.port = port
    server.until(lambda: server.get("/readyz")[0] == 200)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
        replies = {"no key": _reply(client.post("/embed", json={"inputs": TIDES}))}
        client.headers["authorization"] = f"Bearer {KEY}"
        replies |= {name: _reply(client.post(route, json=body)) for name, (route, body) in REQUESTS.items()}
    found |= {"replies": replies, "serve": _service(server)}

    for name, process in (("sink", sink), ("serve", server)):
        exits[f"{name}, on SIGTERM"] = process.terminate()
        found[name]["logs"] = {event: shape(process.events(event)[0]) for event in ("started", "stopped")}
    return found | {"exit statuses": exits}


def _service(process):
    routes = {route: process.get(route)[0] for route in PROBES}
    return {"routes": routes, "metrics": metrics(process.get("/metrics")[1])}


def _reply(response):
    headers = sorted(name for name in response.headers if name not in ("date", "server", "content-length"))
    return {"status": response.status_code, "headers": headers, "body": shape(response.json())}
