"""CatBoost's symmetric trees, whose splits may depend on several columns at once."""
