# DaemonSets with the shapes that Talos gives kube-proxy and that Calico's operator gives calico-node. Their
# containers only wait, since the test looks at what the webhook made of them.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: kubeconfig-in-cluster, namespace: kube-system}
    data:
      kubeconfig: |
        current-context: local
        contexts: [{name: local, context: {cluster: local, user: service-account}}]
        clusters:
          - name: local
            cluster: {server: "https://127.0.0.1:7445", certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt}
        users: [{name: service-account, user: {tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token}}]
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: kube-proxy-config-9c41e7, namespace: kube-system}
    data:
      config.conf: |
        clientConnection: {kubeconfig: /etc/kubernetes/kubeconfig}
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: talos-kube-proxy, namespace: kube-system, labels: {shape: talos}}
    spec:
      selector: {matchLabels: {shape: talos}}
      template:
        metadata: {labels: {shape: talos}}
        spec:
          <<: &agent
            hostNetwork: true
            nodeSelector: {kubernetes.io/hostname: node-1}
            terminationGracePeriodSeconds: 0
          serviceAccountName: kube-proxy
          containers:
            - name: kube-proxy
              image: images.test/absent:1
              imagePullPolicy: Never
              command: [/usr/local/bin/kube-proxy, --config=/var/lib/kube-proxy/config.conf]
              volumeMounts:
                - {name: kubeconfig, mountPath: /etc/kubernetes}
                - {name: config, mountPath: /var/lib/kube-proxy}
          volumes:
            - {name: kubeconfig, configMap: {name: kubeconfig-in-cluster}}
            - {name: config, configMap: {name: kube-proxy-config-9c41e7}}

  - {apiVersion: v1, kind: Namespace, metadata: {name: calico-system}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: calico-node, namespace: calico-system}}
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: cni-config, namespace: calico-system}
    data:
      config: '{"name":"$(NOT_A_VARIABLE)$$","plugins":[{"type":"calico","kubernetes":{"k8s_api_root":"https://203.0.113.1:443","kubeconfig":"__KUBECONFIG_FILEPATH__"}}]}'
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: calico-node, namespace: calico-system, labels: {shape: operator}}
    spec:
      selector: {matchLabels: {shape: operator}}
      template:
        metadata: {labels: {shape: operator}}
        spec:
          <<: *agent
          serviceAccountName: calico-node
          initContainers:
            - name: install-cni
              image: images.test/tools:1
              command: [busybox, sh, -c, "busybox env | busybox grep -e CNI_NETWORK_CONFIG -e KUBERNETES_SERVICE_"]
              env:
                - {name: CNI_NETWORK_CONFIG, valueFrom: {configMapKeyRef: {name: cni-config, key: config}}}
                - {name: KUBERNETES_SERVICE_HOST, value: 203.0.113.1}
                - {name: KUBERNETES_SERVICE_PORT, value: "443"}
          containers: [{name: calico-node, image: "images.test/tools:1"}]
