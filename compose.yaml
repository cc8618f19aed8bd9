name: baton

x-fleet-member: &fleet-member
  restart: unless-stopped
  init: true
  # Longer than a drain, so that a stopping worker can finish what no peer can take.
  stop_grace_period: 30s
  depends_on:
    redis:
      condition: service_healthy
  networks: [default, queue]

x-worker: &worker
  <<: *fleet-member
  build:
    context: .
    target: worker
  command: [worker, "${BATON_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"]
  environment: &worker-environment
    BATON_REDIS_URL: redis://redis:6379
    BATON_THREADS:
    BATON_QUANTIZE:
    HF_TOKEN:
  volumes:
    - models:/home/baton/.cache
  healthcheck:
    test: [CMD, baton, status, --check]
    interval: 15s
    timeout: 10s
    start_period: 30m

services:
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    restart: unless-stopped
    # No port is published, and this network has no way out.
    networks: [queue]
    volumes:
      - queue:/data
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s

  api:
    <<: *fleet-member
    build:
      context: .
      target: api
    environment:
      BATON_REDIS_URL: redis://redis:6379
      BATON_AUTH:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_EXPORTER_OTLP_PROTOCOL:
    ports:
      - "127.0.0.1:${BATON_PORT:-8000}:8000"
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s

  batch-worker:
    <<: *fleet-member
    build:
      context: .
      target: api
    command: [batch-worker]
    environment:
      BATON_REDIS_URL: redis://redis:6379

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    environment:
      <<: *worker-environment
      # With auto, a driver that is too old would leave it serving on the CPU.
      BATON_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

networks:
  queue:
    internal: true

volumes:
  models:
  queue:
