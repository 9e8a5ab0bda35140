# docker compose up --build, then open http://127.0.0.1:3000. See docs/monitoring.md.
name: tideturn

x-tideturn: &tideturn
  build: .
  init: true
  environment: &environment
    TIDETURN_BROKER: kafka:19092

x-checked: &checked
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 60s

services:
  kafka:
    image: apache/kafka:4.3.1
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      <<: *checked
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]

  # A worker needs its input topics to exist.
  topics:
    <<: *tideturn
    depends_on: {kafka: {condition: service_healthy}}
    command:
      - sh
      - -ec
      - |
        tideturn generate stagger --rows 1 | tideturn feed - --topic shapes --partitions 2
        tideturn generate blobs --rows 1 | tideturn feed - --topic points --partitions 2

  worker:
    <<: *tideturn
    restart: unless-stopped
    stop_grace_period: 60s
    deploy: {replicas: 2}
    depends_on: {topics: {condition: service_completed_successfully}}
    command: [tideturn, worker, stack.toml, --data-dir, data, --metrics-port, "9464", --json-logs]
    environment:
      <<: *environment
      TIDETURN_METRICS_HOST: 0.0.0.0 # Inside Compose's network. The port is not published.
    volumes:
      - ./examples/stack.toml:/home/tideturn/stack.toml:ro
      - workers:/home/tideturn/data
    healthcheck:
      <<: *checked
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:9464/healthz')"]

  # Two drifting streams, for about three hours.
  feeder:
    <<: *tideturn
    depends_on: {topics: {condition: service_completed_successfully}}
    command:
      - sh
      - -ec
      - |
        tideturn generate stagger --rows 5000000 --period 20000 --noise 0.05 | tideturn feed - --topic shapes --rate 500 &
        tideturn generate blobs --rows 5000000 --period 10000 | tideturn feed - --topic points --rate 500
        wait

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./grafana/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    depends_on: {prometheus: {condition: service_healthy}}
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # There is no admin, and so no password: anyone on this machine may look, and no one may edit.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/accuracy.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

volumes:
  kafka:
  workers:
  prometheus:
  grafana:
