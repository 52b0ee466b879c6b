"""The Transformer itself (section 3)."""
