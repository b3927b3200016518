"""The one loop: test sets and measures in, per-image results and a Report out."""
