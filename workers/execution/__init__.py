"""The worker process, its inference subprocess and its periodic maintenance tasks."""
