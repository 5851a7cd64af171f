"""Follows a project's uv.lock or pylock.toml."""
