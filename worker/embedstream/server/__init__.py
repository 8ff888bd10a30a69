"""`embedstream serve` embeds queries over HTTP with the worker's model, and searches a store."""
