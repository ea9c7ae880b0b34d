# From this folder, with `pip install openai`:
#
#   export API_KEY=$(openssl rand -hex 16)
#   skyhop serve up -n chat --infra local --secret API_KEY service.yaml
#   python chat.py "$(skyhop serve status chat --endpoint)" "Hello there"
#   skyhop serve down chat
#
# For a real model, ask for a GPU and an image that has vLLM, and change `run` to:
#   vllm serve "$MODEL" --port "$SKYHOP_SERVE_PORT"
service:
  ports: 8000
  readiness_probe: /v1/models
  replica_policy:
    min_replicas: 0
    max_replicas: 3
    target_qps_per_replica: 5
  load_balancer:
    auth_token: $API_KEY

resources:
  cpus: 0.05

envs:
  MODEL: parrot

secrets:
  API_KEY: null

workdir: .

run: python3 server.py "$SKYHOP_SERVE_PORT"
