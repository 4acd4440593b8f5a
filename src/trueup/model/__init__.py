"""Stock transformers models: finding, loading, running on packs, and saving."""
