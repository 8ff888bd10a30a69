"""The files that people have, as a stream of input messages. Knows no broker and no model."""
