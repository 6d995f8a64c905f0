"""Our attention backend for transformers. Importing `registration` registers it."""
