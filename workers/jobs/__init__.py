"""Job records, their state machines and their storage in Redis."""
