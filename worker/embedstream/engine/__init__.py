"""Turns texts into checked vectors. The engine knows nothing about brokers.

A job passes through these modules in order:

- `client`: lets callers submit jobs and receive results. A job is one text to embed. `core` holds the
  `Engine` that a client wraps.
- `backlog`: holds the jobs that wait to be tokenized.
- `preprocessor`: removes markup, adds the prompt, tokenizes, and cuts long documents into chunks.
- `cache`: supplies the vectors that were computed before, so that their texts skip the remaining steps.
- `batcher`: groups texts of similar length into batches.
- `lanes`: runs the threads. A lane is an inference thread that runs one batch at a time.
- `guard`: calls the backend, checks each vector, and retries a text whose vector is bad. `ladder` decides
  which retries to make.
"""
