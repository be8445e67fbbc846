# Required: the apiservers' own addresses, such as https://192.0.2.1:6443. Do not use the `kubernetes`
# Service or the address that agents connect to, because either may lead back to the proxy.
upstreams: []

# Enable the agents that will use the proxy. A preset lets the proxy read the resources that
# the agent reads, loads them at startup (--warm), and lets the agent's pods share their
# SubjectAccessReviews (--shared-identity). files/presets.yaml lists the resources and accounts.
presets:
  calico: false
  cilium: false
  flannel: false
  kube-proxy: false

# More resources to cache and load at startup. The chart grants get, list and watch on them. Write them as
# for --warm: `configmaps`, `ippools.whereabouts.cni.cncf.io`, `nodes:json`.
extraResources: []
# More accounts for --shared-identity, as system:serviceaccount:NAMESPACE:NAME. Use this if an agent
# runs in a different namespace from the one that its preset expects.
extraSharedIdentities: []

# Add the rules of each chosen preset. Recommended. Calico's rule lets its IPAM get a list of block
# affinities that is up to 3 s old; the other presets have no rules. See docs/rules.md.
presetRules: false
# Your own rules, as in the config file. They come before the presets' rules, and so win over them.
rules: []

# Forward every request, and report which reads the cache would have answered.
observe: false

# More settings for the proxy's config file (see docs/configuration.md). They override the chart's.
config: {}

image:
  # Build the image from deploy/Dockerfile, and push it to a registry that your nodes can pull from.
  repository: kube-levee
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 3
# These are ports on the host network, so each node can run only one replica.
port: 7443
adminPort: 7444
# After SIGTERM, how long a replica waits for its clients to move to other replicas.
drainSeconds: 120

tls:
  # The Secret with the serving certificate (tls.crt, tls.key). Create it with `kube-levee certs --secret`,
  # or enable certManager.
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
  requests:
    cpu: 500m
    memory: 512Mi
  # By default, the cache may use half of the memory limit.
  limits:
    memory: 2Gi

nodeSelector:
  kubernetes.io/os: linux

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
