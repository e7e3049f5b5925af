"""The mcif CLI. Each command imports its dependencies when it runs, which keeps --help fast."""
