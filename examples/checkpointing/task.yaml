# From this folder:
#   skyhop volumes apply -y volume.yaml
#   skyhop jobs launch -y task.yaml      # add --use-spot if the cluster has spot nodes
# While it runs, delete the job's pod with kubectl, and watch it carry on. At the end:
#   skyhop volumes delete checkpoints
name: trainer

resources:
  cpus: 0.1

workdir: .

volumes:
  /checkpoints: checkpoints

envs:
  CHECKPOINTS: /checkpoints
  STEPS: 300

run: python3 train.py
