# A local stack for trying embedstream: docker compose -f deploy/compose.yaml up --build
# No service has a password, so the ports are open to this machine only.
name: embedstream

services:
  kafka:
    image: apache/kafka:4.2.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092 --list
      interval: 10s
      timeout: 30s
      retries: 12

  # The input's partition count limits how many workers can share the input.
  input-topic:
    image: apache/kafka:4.2.0
    command: >-
      /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092
      --create --if-not-exists --topic texts --partitions 6
    depends_on:
      kafka: {condition: service_healthy}

  worker:
    build: &image {context: .., dockerfile: deploy/Dockerfile}
    environment: &settings
      EMBEDSTREAM_BROKER: kafka://kafka:19092
      EMBEDSTREAM_INPUT: texts
      EMBEDSTREAM_OUTPUT: vectors
      EMBEDSTREAM_MODEL: ${EMBEDSTREAM_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
      EMBEDSTREAM_INCLUDE_TEXT: "true"
      EMBEDSTREAM_STORE: postgresql://postgres@postgres/postgres
      OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-} # If it is set, spans go to that collector.
    volumes: ["models:/models"]
    deploy:
      replicas: 2
      resources:
        limits: {cpus: "2"} # a worker runs one inference thread for each core that it may use
    restart: unless-stopped
    stop_grace_period: 35s # longer than --shutdown-timeout
    depends_on:
      input-topic: {condition: service_completed_successfully}

  postgres:
    image: pgvector/pgvector:0.8.7-pg18
    ports: ["127.0.0.1:5432:5432"]
    environment: {POSTGRES_HOST_AUTH_METHOD: trust}
    volumes: ["postgres:/var/lib/postgresql"]

  # The sink retries until PostgreSQL is up, so it needs no depends_on for it.
  sink:
    build: *image
    command: sink
    environment: *settings
    restart: unless-stopped
    depends_on:
      kafka: {condition: service_healthy}
      postgres: {condition: service_started}

  # curl localhost:8080/search -d '{"query": "tides"}'
  server:
    build: *image
    command: serve --host 0.0.0.0 --port 9400 # the port that the image's health check probes
    ports: ["127.0.0.1:8080:9400"]
    environment: *settings
    volumes: ["models:/models"]
    restart: unless-stopped
    depends_on: [postgres]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/embedstream.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/embedstream.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/embedstream.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/embedstream.json:ro
    depends_on: [prometheus]

volumes:
  kafka:
  models:
  postgres:
