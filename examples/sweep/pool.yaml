# Six learning rates on two workers, which are set up once. From this folder:
#   skyhop jobs pool apply -y -p sweep pool.yaml     # add --infra local to try it here
#   skyhop jobs launch -y --pool sweep --num-jobs 6 job.yaml
#   skyhop jobs queue --pool sweep
#   skyhop jobs logs ID
#   skyhop jobs pool down -y sweep
pool:
  workers: 2

resources:
  cpus: 0.5

setup: python3 --version
