# The apiservers' own addresses, such as https://192.0.2.1:6443. Do not use the address that agents
# connect to, because it may lead back to the proxy. With enroll.enabled you can leave this empty, and
# the addresses behind the `kubernetes` Service are used. Otherwise it is required.
upstreams: []

# Enrolment points the presets' agents at the proxy as their pods are created, through a relay on each
# node. It needs no load balancer and no certificate of yours. See docs/deploying.md.
enroll:
  enabled: false
  # More service accounts whose DaemonSets, Deployments and StatefulSets are enrolled, on either network. Write
  # each as NAMESPACE:NAME, or as NAMESPACE:* for all of a namespace. The replicas may then read all that they
  # cache by default, and load it when somebody asks for it.
  accounts: []
  # With false, no relay runs, and only pods on the pod network are enrolled.
  relays: true
  # Enrol only the agents on nodes with these labels. This does not move the relays.
  nodeSelector: {}
  # Ports on the host network. The control plane must be able to reach the webhook's. The relay itself
  # always listens on 127.0.0.1:7442.
  webhookPort: 7445
  relayAdminPort: 7441
  relayResources:
    requests: {cpu: 10m, memory: 32Mi}
  webhookResources:
    requests: {cpu: 10m, memory: 32Mi}
  # Where the relays run. By default that is every Linux node but virtual ones, such as Fargate's. Agents are
  # enrolled only where a relay runs. If you take a relay away, its node's enrolled agents are cut off for about
  # a minute, and then restarted. So first narrow enroll.nodeSelector, and restart them yourself.
  relayNodeSelector: {}
  # If empty, the relays tolerate every taint.
  relayTolerations: []
  relayAffinity: {}
  # Where `kube-levee enroll` and the give-back Job run. Whoever controls that node can change the agents' pods,
  # so choose the control plane if you can: {node-role.kubernetes.io/control-plane: ""}.
  webhookNodeSelector: {}
  # These are added to the chart's own, which cover control-plane nodes and nodes that have no network yet.
  webhookTolerations: []
  webhookAffinity: {}
  # Go on serving the certificate of tls.secretName to agents that come through your own load balancer.
  # This is implied if Helm finds that Secret, or if tls.certManager is enabled.
  keepCertificate: false
  # When you turn enrolment off, give the agents back first. This is implied if Helm finds the relays,
  # so you need it only with `helm template` or a GitOps tool.
  giveBack: false
  # How long Helm waits for the agents to be given back. Its --timeout must be longer.
  giveBackSeconds: 270

# Enable the agents that will use the proxy. A preset lets the proxy read the resources that
# the agent reads, loads them at startup (--warm), and lets the agent's pods share their
# SubjectAccessReviews (--shared-identity). files/presets.yaml lists the resources and accounts.
presets:
  calico: false
  # For Calico with Typha, as its operator runs it. It holds only what the CNI plugin still lists.
  calico-typha: false
  cilium: false
  flannel: false
  kube-proxy: false
# More accounts for a chosen preset, as NAMESPACE:NAME, where its agent runs as another than the usual one.
# For example: {flannel: ["kube-system:flannel"]}. They are enrolled, and get the preset's rules.
presetAccounts: {}

# More resources to cache and load at startup. The chart grants get, list and watch on them. Write them as
# for --warm: `configmaps`, `ippools.whereabouts.cni.cncf.io`, `nodes:json`.
extraResources: []
# More accounts for --shared-identity, as system:serviceaccount:NAMESPACE:NAME.
extraSharedIdentities: []
# Accept the tokens of the presets' accounts, of enroll.accounts and of extraSharedIdentities by their signatures, so
# that agents cost the apiserver no TokenReview each. The replicas may then list and watch pods. Read docs/security.md first.
localTokenChecks: false

# Add the rules of each chosen preset. Recommended. They compress the agents' watches, leave out fields and
# updates that those agents do not read, and let Calico's list of block affinities be 3 s old. See docs/rules.md.
presetRules: false
# Your own rules, as in the config file. They come before the presets' rules, and so win over them.
# A change restarts no pod: the replicas reload it within about a minute.
rules: []

# Forward every request, and report how much of the apiserver's work the cache would have saved.
observe: false

# More settings for the proxy's config file (see docs/configuration.md). They override the chart's.
# The chart grants get, list and watch on what `cache` and `warm` name, except for `*`.
config: {}

image:
  # Build the image from deploy/Dockerfile, and push it to a registry that your nodes can pull from.
  repository: kube-levee
  # Defaults to the chart's appVersion.
  tag: ""
  # Such as sha256:0123... It takes precedence over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Replaces the name that the chart gives its objects.
fullnameOverride: ""

# With enrolment, 0 sends every agent to the apiservers without a restart.
replicas: 3
# Listen on IPv6 as well as IPv4. This is implied if Helm finds that the apiservers have IPv6 addresses.
ipv6: false
# These are ports on the host network, so each node can run only one replica.
port: 7443
adminPort: 7444
# After SIGTERM, how long a replica waits for its clients to move to other replicas. If you raise this
# or `replicas`, `helm upgrade --wait` may need a longer --timeout.
drainSeconds: 45

tls:
  # The Secret with the serving certificate (tls.crt, tls.key). Create it with `kube-levee certs --secret`,
  # or enable certManager. Enrolment does not need it.
  secretName: kube-levee-tls
  certManager:
    enabled: false
    issuerRef: {}
    dnsNames: []
    ipAddresses: []

# A Secret with a front-proxy certificate (tls.crt, tls.key). The proxy needs it to forward requests from
# agents that authenticate with client certificates.
frontProxySecretName: ""

resources:
  # A replica takes about 900Mi for 100,000 pods and 5,000 agents, so this request suits half of that.
  requests:
    cpu: 500m
    memory: 512Mi
  # By default, the cache may use half of the memory limit. This one holds 100,000 pods and 5,000 agents.
  limits:
    memory: 4Gi

# These apply to the replicas' pods. The Job that checks an upgrade runs on the same nodes, with the same
# extraEnv and extraVolumes.
nodeSelector:
  kubernetes.io/os: linux
# Nodes that have no network yet, and nodes that are set aside for the cluster's own pods.
tolerations:
  - {operator: Exists, key: node.kubernetes.io/not-ready, effect: NoSchedule}
  - {operator: Exists, key: node.kubernetes.io/not-ready, effect: NoExecute}
  - {operator: Exists, key: node.kubernetes.io/network-unavailable}
  - {operator: Exists, key: node.cloudprovider.kubernetes.io/uninitialized}
  - {operator: Exists, key: node.cilium.io/agent-not-ready}
  - {operator: Exists, key: node-role.kubernetes.io/control-plane}
  - {operator: Exists, key: CriticalAddonsOnly}
# Each of the chart's pods keeps off virtual nodes, unless you give it a required node affinity of your own.
affinity: {}
# If empty, the replicas are spread over zones where possible.
topologySpreadConstraints: []
priorityClassName: system-cluster-critical
podAnnotations: {}
podLabels: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# Gives the proxy's own lists, watches and reviews this priority level on the apiserver, so that they do
# not queue behind other workloads.
flowSchema:
  enabled: true
  priorityLevel: system

# serviceMonitor and alerts need the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
