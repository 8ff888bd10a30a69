"""The vector cache, which keeps the unchanged chunks of an edited document away from the model.

- `entries`: computes keys, and packs and checks entries. An entry holds a vector, and no text or id.
- `vectors`: holds entries in memory, in front of an optional external store.
- `external`: runs that store on a thread of its own, so that a slow or broken store costs only a bounded
  time. The stores are in `folder` and `redis_store`.
- `pieces`: tells the lanes which pieces still need the model.
"""
