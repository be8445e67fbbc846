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
