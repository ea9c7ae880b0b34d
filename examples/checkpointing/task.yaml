# From this folder:
#   skyhop volumes apply -y volume.yaml
#   skyhop jobs launch -y task.yaml
# Then delete the job's pod, and watch it carry on.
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
