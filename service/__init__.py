"""The HTTP API and the mcif command."""
