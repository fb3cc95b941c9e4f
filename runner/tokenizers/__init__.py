"""Tokenizers, and finding their files."""
