"""The vector cache, which keeps the unchanged chunks of an edited document away from the model.

- `entries`: computes keys, and packs and checks entries. An entry holds a vector, and no text or id.
- `vectors`: holds entries in memory, in front of an optional external storage.
- `external`: runs that storage on a thread of its own, so that a slow or broken storage costs only a bounded
  time. `folder` and `redis` implement the two kinds of storage.
- `pieces`: tells the lanes which pieces still need the model.
"""
