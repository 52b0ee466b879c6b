"""What a model has learned: its attention maps, a viewer for them, and figures fit for a paper."""
