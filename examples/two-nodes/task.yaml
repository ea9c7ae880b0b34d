# Each node estimates pi from its own samples. From this folder:
#   skyhop launch -c demo task.yaml --infra local
#   skyhop down demo
name: pi
num_nodes: 2
workdir: .

envs:
  SAMPLES: 200000

setup: |
  echo "Setting up node $SKYPILOT_SETUP_NODE_RANK"

run: |
  awk -v seed="$SKYPILOT_NODE_RANK" -v samples="$SAMPLES" -f estimate.awk
