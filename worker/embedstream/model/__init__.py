"""A hub id or folder to checked files, tokenizer, pooling, Dense layers, prompts and fingerprint."""
