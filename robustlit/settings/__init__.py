"""Typed, frozen option groups. They import no torch, so that a config is checked at once."""
