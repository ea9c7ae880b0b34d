# Data-parallel training on two nodes. From this folder:
#   skyhop launch -y -c ddp task.yaml --gpus L4:1    # or --infra local, on CPUs
#   skyhop down -y ddp
name: ddp
num_nodes: 2
workdir: .

envs:
  MASTER_PORT: 29500

setup: python3 -c 'import torch' 2>/dev/null || pip install torch numpy

run: |
  python3 -m torch.distributed.run \
    --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" \
    --nproc-per-node "$((SKYPILOT_NUM_GPUS_PER_NODE > 0 ? SKYPILOT_NUM_GPUS_PER_NODE : 1))" \
    --master-addr "$(echo "$SKYPILOT_NODE_IPS" | head -n 1)" --master-port "$MASTER_PORT" \
    train.py
