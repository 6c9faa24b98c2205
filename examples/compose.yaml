# docker compose -f examples/compose.yaml up
# Serves the demo's export. For another, set EXPORT to the absolute path of its folder of versions.
services:
  lface:
    image: tensorflow/serving:${SERVING_VERSION:-2.20.0}
    environment:
      MODEL_NAME: lface
      # On AVX2, oneDNN is very slow on a batch of one.
      TF_ENABLE_ONEDNN_OPTS: "0"
    command:
      - --enable_batching=true
      - --batching_parameters_file=/config/batching.config
    volumes:
      - ${EXPORT:-../runs/demo/export}:/models/lface:ro
      - ./batching.config:/config/batching.config:ro
    # TF Serving has no authentication, so the ports are open to this machine alone.
    ports:
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
