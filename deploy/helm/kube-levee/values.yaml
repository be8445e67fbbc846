# The apiservers' own addresses, such as https://192.0.2.1:6443. Required. Never the `kubernetes`
# Service or the address that agents use: either may lead back to the proxy.
upstreams: []

# Each grants list and watch on what that agent reads, warms it, and shares its pods' verdicts.
presets:
  calico: false
  cilium: false
  flannel: false
  kube-proxy: false

# More to mirror and warm, as in --warm: `configmaps`, `ippools.whereabouts.cni.cncf.io`, `nodes:json`.
extraResources: []
# More accounts for --shared-identity, such as an agent in another namespace than its preset expects.
extraSharedIdentities: []

# Forward everything, and report what the cache would absorb.
observe: false

# Further keys of the config file. They win over those that the chart sets.
config: {}

image:
  # Build it from deploy/Dockerfile, and push it where your nodes can pull it.
  repository: kube-levee
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 3
# On the host's network, so a node can have only one replica.
port: 7443
adminPort: 7444
drainSeconds: 120

tls:
  # Holds tls.crt and tls.key, from `kube-levee certs --secret` or from cert-manager.
  secretName: kube-levee-tls
  certManager:
    enabled: false
    issuerRef: {}
    dnsNames: []
    ipAddresses: []

# A Secret with a front-proxy certificate (tls.crt, tls.key), if agents use client certificates.
frontProxySecretName: ""

resources:
  requests:
    cpu: 500m
    memory: 512Mi
  # Half of the memory limit is the cache's budget.
  limits:
    memory: 2Gi

nodeSelector:
  kubernetes.io/os: linux

# Keeps the proxy's own fills and reviews from queueing behind other workloads.
flowSchema:
  enabled: true
  priorityLevel: system

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
