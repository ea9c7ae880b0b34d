name: checkpoints
type: k8s-pvc
infra: k8s
size: 1Gi
