"""File storage for jobs: the filesystem and S3 stores, upload spooling and scratch directories."""
