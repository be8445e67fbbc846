# Every released value of the chart. The comment on a line is what the value must put in the output.
upstreams: ["https://released-upstream"] # released-upstream
presets:
  calico: true # calico-cni-plugin
  cilium: true # cilium.io
  flannel: true # kube-flannel:flannel
  kube-proxy: true # servicecidrs
extraResources: [released-resources.example.test] # released-resources
extraSharedIdentities: [released-identity] # released-identity
observe: true # observe: true
config: {client-qps: 17} # client-qps: 17
image:
  repository: released-repository # released-repository
  tag: released-tag # released-tag
  digest: ""
  pullPolicy: Never # Never
  pullSecrets: [{name: released-pull-secret}] # released-pull-secret
replicas: 7 # replicas: 7
port: 17443 # 0.0.0.0:17443
adminPort: 17444 # 0.0.0.0:17444
drainSeconds: 77 # drain-timeout: 77s
tls:
  secretName: released-tls # released-tls
  certManager:
    enabled: true # kind: Certificate
    issuerRef: {name: released-issuer} # released-issuer
    dnsNames: [released.example] # released.example
    ipAddresses: [192.0.2.77] # 192.0.2.77
frontProxySecretName: released-front-proxy # released-front-proxy
resources: {limits: {memory: 7Gi}} # 7Gi
nodeSelector: {released-node: "yes"} # released-node
flowSchema:
  enabled: true # kind: FlowSchema
  priorityLevel: released-level # released-level
serviceMonitor:
  enabled: true # kind: ServiceMonitor
  labels: {released-monitor: "yes"} # released-monitor
alerts:
  enabled: true # kind: PrometheusRule
  labels: {released-alerts: "yes"} # released-alerts
global: {}
enroll:
  enabled: true # kind: MutatingWebhookConfiguration
  nodeSelector: {released-agent-node: "yes"} # released-agent-node
  webhookPort: 17445 # :17445
  relayAdminPort: 17441 # 0.0.0.0:17441
  relayResources: {limits: {memory: 71Mi}} # 71Mi
  webhookResources: {limits: {memory: 72Mi}} # 72Mi
  keepCertificate: true # secretName: released-tls
  giveBack: false
  giveBackSeconds: 777
presetRules: true # compress-watches
rules: [{name: released-rule, match: {users: a}, reject: true}] # released-rule
fullnameOverride: released-name # name: released-name-relay
ipv6: false
tolerations: [{key: released-taint}] # released-taint
affinity: {podAffinity: {released-affinity: "yes"}} # released-affinity
topologySpreadConstraints: [{topologyKey: released-topology}] # released-topology
priorityClassName: released-priority # released-priority
podAnnotations: {released-annotation: "yes"} # released-annotation
podLabels: {released-label: "yes"} # released-label
extraEnv: [{name: RELEASED_VARIABLE}] # RELEASED_VARIABLE
extraVolumes: [{name: released-volume}] # released-volume
extraVolumeMounts: [{mountPath: /released-mount}] # /released-mount
