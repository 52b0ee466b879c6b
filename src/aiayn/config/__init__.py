"""Settings: `schema` holds what they are, `files` how they are read and overridden."""
