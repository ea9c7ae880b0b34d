# JupyterLab on a node, with no port open to anyone else. From this folder:
#   skyhop launch -y -d -c notebook task.yaml --gpus L4:1
#   skyhop logs notebook      # wait for the address, with its token; then Ctrl-C
#   skyhop port-forward notebook 8888
#   skyhop down -y notebook
name: notebook

resources:
  # The notebook is a job that never ends, so only a hard limit can free its node.
  autostop: {idle_minutes: 480, down: true, wait_for: none}

envs:
  PORT: 8888

setup: python3 -c 'import jupyterlab' 2>/dev/null || pip install jupyterlab

run: |
  python3 -m jupyterlab --no-browser --allow-root --ip 127.0.0.1 --port "$PORT" --ServerApp.port_retries 0
