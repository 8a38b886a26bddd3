"""sentence-transformers models on strings: a `CrossEncoder`'s scores and a `SentenceTransformer`'s similarity."""
