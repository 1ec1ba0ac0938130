"""Schema linking by text alone, for `prompts = "linked"` and for schemas too large to show whole."""
