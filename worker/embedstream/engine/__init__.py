"""Texts to checked vectors. Knows no broker."""
