# Gives the servers or the workers an RDMA device, and lets them pin memory.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: StatefulSet|Job
      labelSelector: app.kubernetes.io/name!=sparsewire-etcd
    patch: |
      # The name is the one that your device plugin gives its resource.
      - op: add
        path: /spec/template/spec/containers/0/resources/limits/rdma~1hca_shared_devices_a
        value: 1
      # A pod cannot set its memlock limit. IPC_LOCK lifts it, but takes effect only for root.
      # Leave these three out if the nodes' container runtime has LimitMEMLOCK=infinity.
      - op: add
        path: /spec/template/spec/containers/0/securityContext/capabilities/add
        value: [IPC_LOCK]
      - op: replace
        path: /spec/template/spec/securityContext/runAsUser
        value: 0
      - op: replace
        path: /spec/template/spec/securityContext/runAsNonRoot
        value: false
