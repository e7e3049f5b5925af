# Set MCIF_API_KEY and REDIS_PASSWORD, then: docker compose up --build. See docs/deployment.md.
name: mcif

# All settings except those that this file fixes: the host, the port, the data directory and the worker count.
# MCIF uses its default for an empty value.
x-settings: &settings
  MCIF_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD, in letters and digits}@redis:6379
  MCIF_API_KEY: ${MCIF_API_KEY:?set MCIF_API_KEY}
  MCIF_MODELS_DIR: ${MCIF_MODELS_DIR:-}
  MCIF_DEFAULT_MODEL: ${MCIF_DEFAULT_MODEL:-}
  MCIF_DEVICE: ${MCIF_DEVICE:-}
  MCIF_PRECISION: ${MCIF_PRECISION:-}
  MCIF_THREADS: ${MCIF_THREADS:-}
  MCIF_S3_BUCKET: ${MCIF_S3_BUCKET:-}
  MCIF_S3_ENDPOINT_URL: ${MCIF_S3_ENDPOINT_URL:-}
  MCIF_KEYS_FILE: ${MCIF_KEYS_FILE:-}
  MCIF_AUDIT_DIR: ${MCIF_AUDIT_DIR:-}
  MCIF_AUDIT_RETENTION_DAYS: ${MCIF_AUDIT_RETENTION_DAYS:-}
  MCIF_TLS_CERT_FILE: ${MCIF_TLS_CERT_FILE:-}
  MCIF_TLS_KEY_FILE: ${MCIF_TLS_KEY_FILE:-}
  # The HTTP port is published only on the host's loopback, so other machines can reach it only through a proxy.
  MCIF_BEHIND_TLS_PROXY: ${MCIF_BEHIND_TLS_PROXY:-true}
  MCIF_TRUSTED_PROXIES: ${MCIF_TRUSTED_PROXIES:-}
  MCIF_OIDC_ISSUER: ${MCIF_OIDC_ISSUER:-}
  MCIF_OIDC_CLIENT_ID: ${MCIF_OIDC_CLIENT_ID:-}
  MCIF_OIDC_CLIENT_SECRET: ${MCIF_OIDC_CLIENT_SECRET:-}
  MCIF_OIDC_ROLES: ${MCIF_OIDC_ROLES:-}
  MCIF_OIDC_GROUPS_CLAIM: ${MCIF_OIDC_GROUPS_CLAIM:-}
  MCIF_OIDC_SCOPES: ${MCIF_OIDC_SCOPES:-}
  MCIF_OIDC_AUDIENCE: ${MCIF_OIDC_AUDIENCE:-}
  MCIF_OIDC_CA_FILE: ${MCIF_OIDC_CA_FILE:-}
  MCIF_SESSION_HOURS: ${MCIF_SESSION_HOURS:-}
  MCIF_DICOM_PORT: ${MCIF_DICOM_PORT:-}
  MCIF_DICOM_AE_TITLE: ${MCIF_DICOM_AE_TITLE:-}
  MCIF_DICOM_ALLOWED_AE_TITLES: ${MCIF_DICOM_ALLOWED_AE_TITLES:-}
  MCIF_DICOM_ALLOWED_HOSTS: ${MCIF_DICOM_ALLOWED_HOSTS:-}
  MCIF_DICOM_ALLOWED_USERS: ${MCIF_DICOM_ALLOWED_USERS:-}
  MCIF_DICOM_ALLOW_PLAINTEXT: ${MCIF_DICOM_ALLOW_PLAINTEXT:-}
  MCIF_DICOM_TLS: ${MCIF_DICOM_TLS:-}
  MCIF_DICOM_TLS_CA_FILE: ${MCIF_DICOM_TLS_CA_FILE:-}
  MCIF_QUIET_SECONDS: ${MCIF_QUIET_SECONDS:-}
  MCIF_SOURCES: ${MCIF_SOURCES:-}
  MCIF_DESTINATIONS: ${MCIF_DESTINATIONS:-}
  MCIF_DEFAULT_DELIVER_TO: ${MCIF_DEFAULT_DELIVER_TO:-}
  MCIF_DELIVER_PARTIAL_STUDIES: ${MCIF_DELIVER_PARTIAL_STUDIES:-}
  MCIF_DELIVERY_ATTEMPTS: ${MCIF_DELIVERY_ATTEMPTS:-}
  MCIF_RETENTION_HOURS: ${MCIF_RETENTION_HOURS:-}
  MCIF_MAX_QUEUED_JOBS: ${MCIF_MAX_QUEUED_JOBS:-}
  MCIF_MAX_UPLOAD_BYTES: ${MCIF_MAX_UPLOAD_BYTES:-}
  MCIF_MIN_FREE_BYTES: ${MCIF_MIN_FREE_BYTES:-}
  MCIF_MAX_ATTEMPTS: ${MCIF_MAX_ATTEMPTS:-}
  MCIF_STALL_SECONDS: ${MCIF_STALL_SECONDS:-}
  MCIF_LEASE_SECONDS: ${MCIF_LEASE_SECONDS:-}
  MCIF_PEER_TIMEOUT_SECONDS: ${MCIF_PEER_TIMEOUT_SECONDS:-}
  MCIF_SENDER_TIMEOUT_SECONDS: ${MCIF_SENDER_TIMEOUT_SECONDS:-}
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:-}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:-}
  AWS_SESSION_TOKEN: ${AWS_SESSION_TOKEN:-}
  AWS_DEFAULT_REGION: ${AWS_DEFAULT_REGION:-us-east-1}
  AWS_CA_BUNDLE: ${AWS_CA_BUNDLE:-}
  AWS_REQUEST_CHECKSUM_CALCULATION: ${AWS_REQUEST_CHECKSUM_CALCULATION:-when_supported}
  AWS_RESPONSE_CHECKSUM_VALIDATION: ${AWS_RESPONSE_CHECKSUM_VALIDATION:-when_supported}
  AWS_EC2_METADATA_DISABLED: ${AWS_EC2_METADATA_DISABLED:-true}

x-mcif: &mcif
  image: mcif:cpu
  init: true
  restart: unless-stopped
  stop_grace_period: 90s
  volumes: ["data:/data"] # jobs, keys, models and certificates
  environment: *settings

x-worker: &worker
  <<: *mcif
  command: [worker]
  depends_on:
    redis: { condition: service_healthy }
    api: { condition: service_started }
  healthcheck:
    test: [CMD, mcif, worker, --check]
    interval: 30s
    start_period: 60s

services:
  api:
    <<: *mcif
    build: { context: ., target: cpu }
    command: [serve, --workers, "0"]
    depends_on:
      redis: { condition: service_healthy }
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import httpx;
          httpx.get('http${MCIF_TLS_CERT_FILE:+s}://127.0.0.1:8000/healthz', verify=False, trust_env=False).raise_for_status()
      interval: 30s
      start_period: 30s

  worker:
    <<: *worker
    pull_policy: never # the api service builds this image
    deploy:
      replicas: ${CPU_WORKERS:-1}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: mcif:cuda
    build: { context: ., target: cuda }
    environment:
      <<: *settings
      MCIF_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  redis:
    image: redis:7.2-alpine
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --requirepass, "${REDIS_PASSWORD}"]
    volumes: ["redis:/data"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  orthanc:
    profiles: [orthanc]
    image: orthancteam/orthanc:24.10.1
    ports: ["127.0.0.1:8042:8042"]
    environment:
      ORTHANC_JSON: >-
        {"DicomAet": "ORTHANC", "AuthenticationEnabled": true, "RegisteredUsers": {"orthanc": "${MCIF_API_KEY}"},
        "DicomModalities": {"mcif": ["MCIF", "api", 11112]}}

volumes:
  data:
  redis:
