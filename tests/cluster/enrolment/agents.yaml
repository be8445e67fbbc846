# DaemonSets with the shapes of Calico's, Cilium's and Flannel's: their accounts, containers, ways of being
# told an address, and kinds of volume. Each container lists nodes as a client in a pod does by default.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: calico-node, namespace: kube-system}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: cilium, namespace: kube-system}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: flannel, namespace: kube-flannel}}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: agents}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
    subjects:
      - {kind: ServiceAccount, namespace: kube-system, name: calico-node}
      - {kind: ServiceAccount, namespace: kube-system, name: cilium}
      - {kind: ServiceAccount, namespace: kube-flannel, name: flannel}
  # Nothing listens at this address, here or in Cilium's variables.
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: kubernetes-services-endpoint, namespace: kube-system}
    data: {KUBERNETES_SERVICE_HOST: 127.0.0.1, KUBERNETES_SERVICE_PORT: "1"}

  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: calico-node, namespace: kube-system, labels: {shape: calico}}
    spec:
      selector: {matchLabels: {shape: calico}}
      template:
        metadata: {labels: {shape: calico}}
        spec:
          <<: &agent
            hostNetwork: true
            nodeSelector: {kubernetes.io/hostname: node-1}
            tolerations: [{operator: Exists}]
            terminationGracePeriodSeconds: 0
          serviceAccountName: calico-node
          initContainers:
            - <<: &lists
                image: images.test/tools:1
                command: [kubectl, get, --raw, "/api/v1/nodes?resourceVersion=0"]
              name: upgrade-ipam
              envFrom: &endpoint
                - configMapRef: {name: kubernetes-services-endpoint, optional: true}
              env: &node
                - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - <<: *lists
              name: install-cni
              envFrom: *endpoint
              volumeMounts: [{name: cni-net-dir, mountPath: /host/etc/cni/net.d}]
            - <<: *lists
              name: mount-bpffs
          containers:
            - <<: &stays
                image: images.test/tools:1
                command: [busybox, sh, -c, "kubectl get --raw /api/v1/nodes?resourceVersion=0 && exec busybox sleep 3600", --]
              name: calico-node
              envFrom: *endpoint
              env: [{name: DATASTORE_TYPE, value: kubernetes}]
              securityContext: {privileged: true}
              volumeMounts: [{name: var-run-calico, mountPath: /var/run/calico}]
          volumes:
            - {name: cni-net-dir, hostPath: {path: /run/net.d, type: DirectoryOrCreate}}
            - {name: var-run-calico, hostPath: {path: /run/calico, type: DirectoryOrCreate}}

  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: cilium, namespace: kube-system, labels: {shape: cilium}}
    spec:
      selector: {matchLabels: {shape: cilium}}
      template:
        metadata: {labels: {shape: cilium}}
        spec:
          <<: *agent
          serviceAccountName: cilium
          automountServiceAccountToken: true
          initContainers:
            - <<: *lists
              name: config
              env: &address
                - {name: K8S_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                - {name: KUBERNETES_SERVICE_HOST, value: 127.0.0.1}
                - {name: KUBERNETES_SERVICE_PORT, value: "1"}
              volumeMounts: [{name: tmp, mountPath: /tmp}]
            - <<: *lists
              name: clean-cilium-state
              env: *address
          containers:
            - <<: *stays
              name: cilium-agent
              args: [--config-dir=/tmp/cilium/config-map, --k8s-api-server-urls=]
              env: *address
              volumeMounts:
                - {name: clustermesh-secrets, mountPath: /var/lib/cilium/clustermesh, readOnly: true}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: tmp, emptyDir: {}}
            - name: clustermesh-secrets
              projected: {sources: [{secret: {name: cilium-clustermesh, optional: true}}]}

  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: kube-flannel-ds, namespace: kube-flannel, labels: {shape: flannel}}
    spec:
      selector: {matchLabels: {shape: flannel}}
      template:
        metadata: {labels: {shape: flannel}}
        spec:
          <<: *agent
          serviceAccountName: flannel
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions: [{key: kubernetes.io/os, operator: In, values: [linux]}]
          initContainers:
            - <<: *lists
              name: install-cni
              volumeMounts: [{name: flannel-cfg, mountPath: /etc/kube-flannel}]
          containers:
            - <<: *stays
              name: kube-flannel
              args: [--ip-masq, --kube-subnet-mgr]
              env: *node
              volumeMounts: [{name: flannel-cfg, mountPath: /etc/kube-flannel}]
          volumes:
            - {name: flannel-cfg, configMap: {name: kube-flannel-cfg, optional: true}}
