# Postgres, SGLang with one replica on each NVIDIA GPU, and treeshot. See docs/guides/deployment.md.
services:
  postgres:
    image: pgvector/pgvector:pg18
    restart: unless-stopped
    environment:
      POSTGRES_DB: treeshot
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    shm_size: 1gb
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 5s
      retries: 20

  sglang:
    image: ${SGLANG_IMAGE:-lmsysorg/sglang:v1.0.1}
    restart: unless-stopped
    entrypoint: [sglang, serve]
    command:
      - --model-path=${MODEL:-Qwen/Qwen3-VL-4B-Instruct}
      - --dp-size=${GPUS:-1}
      - --host=0.0.0.0
      - --port=30000
      - --enable-cache-report
    environment:
      HF_TOKEN:
      SGLANG_VLM_CACHE_SIZE_MB: 2048
    ipc: host
    volumes:
      - sglang:/root/.cache/huggingface
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  treeshot:
    build: .
    restart: unless-stopped
    init: true
    depends_on:
      postgres: { condition: service_healthy }
      sglang: { condition: service_started }
    environment:
      TREESHOT_API_KEY: ${TREESHOT_API_KEY:?set TREESHOT_API_KEY}
      TREESHOT_DATABASE: postgresql://postgres@postgres/treeshot
      PGPASSWORD: ${POSTGRES_PASSWORD}
      TREESHOT_TARGET: http://sglang:30000/v1
      TREESHOT_SCORER: http://sglang:30000/v1
      HF_TOKEN:
    ports:
      - 127.0.0.1:8787:8787
    volumes:
      - treeshot:/data
    stop_grace_period: 310s

volumes:
  postgres:
  sglang:
  treeshot:
