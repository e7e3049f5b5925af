"""The job, delivery and push state machines. They modify a record in memory and do no I/O."""
