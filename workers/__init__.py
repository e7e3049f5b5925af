"""Job state, file storage, result delivery and the worker that executes jobs."""
