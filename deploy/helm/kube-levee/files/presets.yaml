# For each agent: the resources that it lists and watches, and the service accounts (NAMESPACE:NAME) that
# it runs as when installed from its usual manifests.
calico:
  resources:
    - pods
    - nodes
    - namespaces
    - serviceaccounts
    - services
    - endpointslices.discovery.k8s.io
    - networkpolicies.networking.k8s.io
    - "*.crd.projectcalico.org"
    - "*.policy.networking.k8s.io"
  # From 3.32, Calico can keep its CRDs here. Usually this group is an aggregated API, which is never
  # cached, so it is loaded only when an agent asks for it.
  onDemand:
    - "*.projectcalico.org"
    # Up to 3.30, confd watches these if it advertises Services.
    - endpoints
  accounts:
    - kube-system:canal
    - kube-system:calico-node
    - kube-system:calico-cni-plugin
    - calico-system:calico-node
    - calico-system:calico-cni-plugin
  # With `presetRules`. Each rule's `users` are the accounts above, unless it names some itself.
  rules:
    # IPAM checks each affinity again with a GET before it uses it, so an old list does no harm.
    - name: calico-affinities
      match:
        resources: [blockaffinities.crd.projectcalico.org]
      max-age: 3s
    - {name: calico-bytes, match: {}, compress-watches: true, omit: [managed-fields]}
    # Of a pod's status, Felix and Typha read only the phase and the addresses. Of a node's, no condition.
    - name: calico-noise
      match:
        users:
          - system:serviceaccount:kube-system:canal
          - system:serviceaccount:kube-system:calico-node
          - system:serviceaccount:calico-system:calico-node
      skip-updates: [node-heartbeats, pod-container-status]
# With Typha, Felix and confd watch through it. The CNI plugin still lists for itself.
calico-typha:
  resources:
    - blockaffinities.crd.projectcalico.org
    - ippools.crd.projectcalico.org
    - ipreservations.crd.projectcalico.org
  # IPAM lists all blocks when a node needs another. confd watches the rest if it advertises Services.
  onDemand:
    - "*.crd.projectcalico.org"
    - "*.projectcalico.org"
    - services
    - endpoints
    - endpointslices.discovery.k8s.io
  accounts:
    - kube-system:canal
    - kube-system:calico-node
    - kube-system:calico-cni-plugin
    - calico-system:calico-node
    - calico-system:calico-cni-plugin
  rules:
    - name: calico-typha-affinities
      match:
        resources: [blockaffinities.crd.projectcalico.org]
      max-age: 3s
# Cilium also watches a few ConfigMaps. They are left out, because a mirror holds a whole resource: every
# replica would get to read and keep all the ConfigMaps of the cluster. Those watches are forwarded.
cilium:
  resources:
    - pods
    - nodes
    - namespaces
    - services
    - endpointslices.discovery.k8s.io
    - networkpolicies.networking.k8s.io
    - customresourcedefinitions.apiextensions.k8s.io:json
    - "*.cilium.io"
  accounts:
    - kube-system:cilium
  # Never `skip-updates`: Cilium writes back its own copies, and can exit on a conflict.
  rules:
    - {name: cilium-bytes, match: {}, compress-watches: true, omit: [managed-fields]}
flannel:
  resources:
    - nodes:json
  accounts:
    - kube-flannel:flannel
  rules:
    - {name: flannel-bytes, match: {}, compress-watches: true, omit: [managed-fields]}
    - {name: flannel-noise, match: {}, skip-updates: [node-heartbeats]}
kube-proxy:
  resources:
    - nodes
    - services
    - endpointslices.discovery.k8s.io
    - servicecidrs.networking.k8s.io
  accounts:
    - kube-system:kube-proxy
  rules:
    - {name: kube-proxy-bytes, match: {}, compress-watches: true, omit: [managed-fields]}
