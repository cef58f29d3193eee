# Three replicated servers and their etcd. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [etcd.yaml, servers.yaml]
images:
  - name: sparsewire
    newName: registry.example.com/sparsewire
    newTag: 0.1.0
# components: [../rdma]
