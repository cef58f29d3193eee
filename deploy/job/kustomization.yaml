# A training job on the servers of ../cluster. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
configMapGenerator:
  - name: train
    files: [train.py]
images:
  - name: sparsewire
    newName: registry.example.com/sparsewire
    newTag: 0.1.0
# components: [../rdma]
