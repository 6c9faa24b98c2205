# docker compose -f examples/compose.yaml up --wait
# Serves the demo's export. For another, set EXPORT to the absolute path of its folder of versions.
services:
  lface:
    image: tensorflow/serving:${SERVING_VERSION:-2.19.1}
    environment:
      MODEL_NAME: lface
      # Exports are measured without oneDNN. Those of 0.2 are very slow with it on one image.
      TF_ENABLE_ONEDNN_OPTS: "0"
    # Do not batch: an empty request then never returns, and a bad image fails its neighbours.
    command:
      # By default, eight gRPC clients on two cores get RESOURCE_EXHAUSTED.
      - --grpc_max_threads=64
    volumes:
      - ${EXPORT:-../runs/demo/export}:/models/lface:ro
    # TF Serving has no authentication, so the ports are open to this machine alone.
    ports:
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    # Healthy once a version is loaded and warm. The image has no curl, so bash asks.
    healthcheck:
      test:
        - CMD
        - bash
        - -c
        - >-
          exec 3<>/dev/tcp/127.0.0.1/8501
          && printf 'GET /v1/models/lface HTTP/1.0\r\n\r\n' >&3
          && grep -q '"AVAILABLE"' <&3
      interval: 10s
      timeout: 5s
      start_period: 5m
