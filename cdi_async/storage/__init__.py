"""Claims: what their annotations ask for and record, how their specs are rendered, and the settings for that."""
