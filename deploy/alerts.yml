groups:
  - name: mcif
    rules:
      - alert: McifUnreachable
        expr: up{job="mcif"} == 0
        for: 2m
        annotations: { summary: "The API or its Redis is unreachable. Run mcif doctor." }
      - alert: McifNoWorker
        expr: max(mcif_workers) == 0
        for: 2m
        annotations: { summary: "No worker is running. Studies remain queued." }
      - alert: McifCudaFallback
        expr: max(mcif_workers_cuda_fallback) > 0
        annotations: { summary: "A worker cannot use its GPU. Its cuda_fallback log event gives the cause." }
      - alert: McifQueueSlow
        expr: max(mcif_queue_oldest_seconds) > 600
        for: 5m
        annotations: { summary: "A job has waited over 10 minutes. Add workers, or check the store." }
      - alert: McifWorkersBreaking
        expr: max(increase(mcif_job_failures_total{code=~"worker_.*|analysis_error"}[1h])) > 0
        annotations: { summary: "A study crashed or hung a worker on every attempt. See the worker's log." }
      - alert: McifUndelivered
        expr: max(mcif_undelivered_oldest_seconds) > 3600
        annotations: { summary: "A result has been undelivered for an hour. The job list shows why." }
      - alert: McifDiskLow
        expr: min(mcif_disk_free_bytes) < 10 * 2^30
        for: 5m
        annotations: { summary: "Under 10 GiB is free. Add space, or shorten MCIF_RETENTION_HOURS." }
