upstreams: []
presets:
  calico: false
  cilium: false
  flannel: false
  kube-proxy: false
extraResources: []
extraSharedIdentities: []
observe: false
config: {}
image:
  repository: kube-levee
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
replicas: 3
port: 7443
adminPort: 7444
drainSeconds: 120
tls:
  secretName: kube-levee-tls
  certManager:
    enabled: false
    issuerRef: {}
    dnsNames: []
    ipAddresses: []
frontProxySecretName: ""
resources:
  requests:
    cpu: 500m
    memory: 512Mi
  limits:
    memory: 2Gi
nodeSelector:
  kubernetes.io/os: linux
flowSchema:
  enabled: true
  priorityLevel: system
serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
