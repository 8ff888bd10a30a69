"""A hub id or folder to checked files, tokenizer, pooling, Dense layers, prompts and fingerprint."""

from embedstream.model.loaded import Model, load_model

__all__ = ["Model", "load_model"]
