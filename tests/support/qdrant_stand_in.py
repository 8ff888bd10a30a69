"""A stand-in for a Qdrant cluster on loopback, since no package has the server.

It speaks the part of the REST API that we use, and follows these rules of the server's source:

- A hash of a point's id picks its shard. An update by filter goes to every shard.
- A snapshot copies one shard after another. A restore over a collection keeps the live metadata.
- A batch runs its operations in order, and stops at the first that fails.
- A key that is scoped to a collection cannot create or update that collection, or change an alias.
- An alias stands for its collection in a request for points. Creating an alias replaces one of that name.
- An upsert replaces the whole point. Its `update_filter` skips a stored point that does not match, but an
  absent point is always inserted. Strict mode needs no index for that filter.
- Each replica evaluates a filter itself. A read asks one replica. With `consistency=all`, it returns only
  the points that are equal on all replicas, and fails if a replica is down.
- The status grey means that optimizations are pending. An update of the optimizers' settings starts them.
- Strong ordering fails while the highest peer is down.
- Strict mode limits upserts, queries, the points in all, the rate of writes, and filters without an index.
"""

import contextlib
import copy
import gzip
import hashlib
import json
import operator
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

_DONE = {"operation_id": 0, "status": "completed"}
_FIXED_CONFIG = {
    "optimizer_config": {
        "deleted_threshold": 0.2,
        "vacuum_min_vector_number": 1000,
        "default_segment_number": 0,
        "flush_interval_sec": 5,
    },
}


class Refusal(Exception):
    """Its arguments are the HTTP status and the message."""


@dataclass
class Collection:
    params: dict
    shards: list  # each maps ids to points
    metadata: dict = field(default_factory=dict)
    strict: dict = field(default_factory=dict)
    indexes: dict = field(default_factory=dict)
    hnsw: dict = field(default_factory=lambda: {"m": 16, "ef_construct": 100, "full_scan_threshold": 10000})
    status: str = "green"
    replica: "Collection | None" = None  # a second replica of every shard
    minute: float = 60  # how many seconds the rate limit takes to refill
    _full_at: float = 0  # when the rate limit will have refilled

    def shard_of(self, point_id):
        digest = hashlib.sha256(str(point_id).encode()).digest()
        return self.shards[int.from_bytes(digest[:4]) % len(self.shards)]

    def snapshot(self, shard):
        return copy.deepcopy(self.shards[shard])

    def points(self, wanted=None):
        """In the order of their ids, numbers first."""
        for condition in _conditions(wanted or {}):
            if self.strict and (key := condition.get("key")) and key not in self.indexes:
                raise Refusal(400, f'Bad request: Index required but not found for "{key}"')
        found = [point for shard in self.shards for point in shard.values() if _matches(point, wanted)]
        return sorted(found, key=lambda point: _order(point["id"]))

    def add_replica(self):
        self.params["replication_factor"] = 2
        self.replica = Collection(self.params, copy.deepcopy(self.shards))
        return self.replica

    def info(self):
        config = {"params": self.params, "metadata": self.metadata, "hnsw_config": self.hnsw, **_FIXED_CONFIG}
        config["strict_mode_config"] = {"enabled": bool(self.strict), **self.strict}
        state = {"status": self.status, "optimizer_status": "ok", "segments_count": 1}
        state["points_count"] = sum(map(len, self.shards))
        return state | {"config": config, "payload_schema": self.indexes}

    def upsert(self, body):
        self._check_limit(len(body["points"]), "upsert_max_batchsize", "upsert limit")
        if len(self.points()) >= (limit := self.strict.get("max_points_count", np.inf)):
            raise Refusal(400, f"Bad request: Max points count limit of {limit} reached!")
        self._spend(len(body["points"]))
        for point in body["points"]:
            stored = self.shard_of(point["id"]).get(point["id"])
            if stored and not _matches(stored, body.get("update_filter")):
                continue
            vector = (
                point["vector"] and (np.array(point["vector"]) / np.linalg.norm(point["vector"])).tolist()
            )
            self.shard_of(point["id"])[point["id"]] = {"payload": {}} | point | {"vector": vector}
        return _DONE

    def delete(self, body):
        ids = body["points"] if "points" in body else [point["id"] for point in self.points(body["filter"])]
        self._spend(len(ids))
        for point_id in ids:
            self.shard_of(point_id).pop(point_id, None)
        return _DONE

    def set_payload(self, body):
        self._spend(len(points := self.points(body.get("filter") or {"must": [{"has_id": body["points"]}]})))
        for point in points:
            point["payload"] = point["payload"] | body["payload"]
        return _DONE

    def batch(self, body):
        if self.replica:
            self.replica.batch(body)
        return [
            getattr(self, kind)(each) for operation in body["operations"] for kind, each in operation.items()
        ]

    def retrieve(self, body):
        return [
            _shown(self.shard_of(each)[each], body) for each in body["ids"] if each in self.shard_of(each)
        ]

    def scroll(self, body):
        self._check_limit(limit := body["limit"], "max_query_limit", "limit")
        start = _order(body.get("offset", 0))
        points = [each for each in self.points(body.get("filter")) if _order(each["id"]) >= start]
        following = points[limit]["id"] if len(points) > limit else None
        return {"points": [_shown(point, body) for point in points[:limit]], "next_page_offset": following}

    def query(self, body):
        self._check_limit(body["limit"], "max_query_limit", "limit")
        direction = np.array(body["query"]["nearest"]) / np.linalg.norm(body["query"]["nearest"])
        scored = [
            _shown(point, body) | {"version": 0, "score": float(direction @ point["vector"])}
            for point in self.points(body.get("filter"))
            if point["vector"]
        ]
        return {"points": sorted(scored, key=lambda point: -point["score"])[: body["limit"]]}

    def _check_limit(self, value, setting, name):
        if value > (limit := self.strict.get(setting, value)):
            raise Refusal(400, f'Bad request: Limit exceeded {value} > {limit} for "{name}".')

    def _spend(self, cost):
        """A token bucket, as in the server."""
        if rate := self.strict.get("write_rate_limit"):
            full_at = max(self._full_at, now := time.monotonic()) + self.minute * (cost / rate)
            if full_at > now + self.minute:
                raise Refusal(429, "Rate limiting exceeded: Write rate limit exceeded")
            self._full_at = full_at


def _order(point_id):
    return isinstance(point_id, str), point_id


def _conditions(wanted):
    return [*(wanted.get("must") or []), *(wanted.get("must_not") or [])]


def _matches(point, wanted):
    must, must_not = ((wanted or {}).get(clause) or [] for clause in ("must", "must_not"))
    return all(_holds(point, each) for each in must) and not any(_holds(point, each) for each in must_not)


def _holds(point, condition):
    if "has_id" in condition:
        return point["id"] in condition["has_id"]
    if "has_vector" in condition:
        return bool(point["vector"])
    value = point["payload"].get(condition["key"])
    if "range" in condition:  # The server compares as floats, and a missing field is in no range.
        bounds = condition["range"].items()
        return isinstance(value, int | float) and all(
            getattr(operator, name)(float(value), bound) for name, bound in bounds
        )
    return bool(set(condition["match"]["any"]) & set(value or []))


def _shown(point, body):
    fields = body.get("with_payload")
    payload = {
        key: value for key, value in point["payload"].items() if fields is True or key in (fields or ())
    }
    return {
        "id": point["id"],
        "payload": payload,
        "vector": point["vector"] if body.get("with_vector") else None,
    }


class QdrantStandIn(contextlib.ExitStack):
    def __init__(self, shards=3):
        super().__init__()
        self.collections, self.requests, self.shards = {}, [], shards
        self.aliases = {}
        self.scoped_key = self.highest_peer_is_down = False
        self.before_batch = self.after_batch = None  # each is called once, and may raise a Refusal
        self._lock = threading.RLock()

    def __enter__(self):
        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.stand_in, self.url = self, f"qdrant://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.callback(server.shutdown)
        return self

    def add(self, name, vectors, metadata=None, **params):
        params = {"vectors": vectors, "shard_number": self.shards, **params}
        self.collections[name] = Collection(params, [{} for _ in range(self.shards)], metadata or {})
        return self.collections[name]

    def answer(self, method, url, body):
        if url.path in ("/aliases", "/collections", "/collections/aliases"):
            self.requests.append(f"{method} {url.path}")
            return self._answer_about_names(url.path, body)
        name, _, path = url.path.removeprefix("/collections/").partition("/")
        name = self.aliases.get(unquote(name), name)
        self.requests.append(request := f"{method} {path}".strip())
        if self.highest_peer_is_down and parse_qs(url.query).get("ordering") == ["strong"]:
            raise Refusal(500, "Service internal error: Failed to apply update with Strong ordering")
        asks_all = parse_qs(url.query).get("consistency") == ["all"]
        if self.highest_peer_is_down and asks_all:
            raise Refusal(500, "Service internal error: The replica set does not have enough active replicas")
        if self.scoped_key and request in ("PUT", "PATCH", "DELETE"):
            raise Refusal(403, "Forbidden: Global manage access is required")
        self._call_once("before_batch", path)
        with self._lock:
            result = self._route(request, unquote(name), body)
            if asks_all and (replica := self.collections[unquote(name)].replica):
                result = [point for point in result if point in replica.retrieve(body)]
        self._call_once("after_batch", path)
        return result

    def _answer_about_names(self, path, body):
        if path == "/collections":
            return {"collections": [{"name": name} for name in self.collections]}
        if path == "/aliases":
            return {"aliases": [{"alias_name": a, "collection_name": c} for a, c in self.aliases.items()]}
        if self.scoped_key:
            raise Refusal(403, "Forbidden: Global manage access is required")
        for action in body["actions"]:
            self.aliases[action["create_alias"]["alias_name"]] = action["create_alias"]["collection_name"]
        return True

    def _call_once(self, hook, path):
        if path == "points/batch" and (call := getattr(self, hook)):
            setattr(self, hook, None)
            call()

    def _route(self, request, name, body):
        if request == "GET exists":
            return {"exists": name in self.collections}
        if request == "PUT":
            if name in self.collections:
                raise Refusal(409, f"Wrong input: Collection `{name}` already exists!")
            return bool(self.add(name, body["vectors"], body.get("metadata")))
        if not (collection := self.collections.get(name)):
            raise Refusal(404, f"Not found: Collection `{name}` doesn't exist!")
        match request:
            case "GET":
                return collection.info()
            case "DELETE":
                return bool(self.collections.pop(name))
            case "PATCH":
                collection.metadata |= body.get("metadata") or {}
                collection.hnsw |= body.get("hnsw_config") or {}
                if collection.status == "grey" and body.get("optimizers_config") is not None:
                    collection.status = "yellow"
                return True
            case "PUT index":
                collection.indexes[body["field_name"]] = {"data_type": body["field_schema"], "points": 0}
                return _DONE
        operation = {"PUT points": "upsert", "POST points": "retrieve"}.get(
            request, request.partition("/")[2]
        )
        return getattr(collection, operation)(body)


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
        try:
            result = self.server.stand_in.answer(self.command, urlsplit(self.path), body)
            status, reply = 200, {"result": result, "status": "ok", "time": 0}
        except Refusal as refusal:
            status, reply = refusal.args[0], {"status": {"error": refusal.args[1]}, "time": 0}
        data = json.dumps(reply, ensure_ascii=False).encode()
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "0")
        if "gzip" in self.headers.get("accept-encoding", ""):
            data = gzip.compress(data, 1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(data)))
        with contextlib.suppress(ConnectionError):  # a client may stop reading
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = _handle

    def log_message(self, *arguments):
        pass
