# Also create a Secret named mcif with MCIF_API_KEY, REDIS_PASSWORD, MCIF_REDIS_URL
# (redis://:PASSWORD@mcif-redis:6379), AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
# Every pod receives all entries of the Secret and this ConfigMap, so other settings can go in either.
apiVersion: v1
kind: ConfigMap
metadata: { name: mcif }
data:
  MCIF_KEYS_FILE: /shared/keys.json
  MCIF_AUDIT_DIR: /shared/audit
  MCIF_BEHIND_TLS_PROXY: "true" # the ingress
  MCIF_MODELS_DIR: /shared/models
  MCIF_S3_BUCKET: mcif
  MCIF_S3_ENDPOINT_URL: https://s3.example.org
  MCIF_RETENTION_HOURS: "168"
  MCIF_THREADS: "2"
