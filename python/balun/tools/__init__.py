"""Tools that measure, check and explain compiled models. docs/measuring.md is their manual."""
