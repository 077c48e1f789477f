"""Files, without knowing what is in them: paths and URLs, durable writes, and checksums."""
