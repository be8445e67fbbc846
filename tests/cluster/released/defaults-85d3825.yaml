upstreams: []
enroll:
  enabled: false
  nodeSelector: {}
  webhookPort: 7445
  relayAdminPort: 7441
  relayResources:
    requests: {cpu: 10m, memory: 32Mi}
  webhookResources:
    requests: {cpu: 10m, memory: 32Mi}
  keepCertificate: false
  giveBack: false
  giveBackSeconds: 270
presets:
  calico: false
  cilium: false
  flannel: false
  kube-proxy: false
extraResources: []
extraSharedIdentities: []
presetRules: false
rules: []
observe: false
config: {}
image:
  repository: kube-levee
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
fullnameOverride: ""
replicas: 3
ipv6: false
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
tolerations:
  - {operator: Exists, effect: NoSchedule}
  - {operator: Exists, effect: NoExecute}
  - {operator: Exists, key: CriticalAddonsOnly}
affinity: {}
topologySpreadConstraints: []
priorityClassName: system-cluster-critical
podAnnotations: {}
podLabels: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
flowSchema:
  enabled: true
  priorityLevel: system
serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
