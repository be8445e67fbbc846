# Every released key of the config file. The test provides the files.
observe: false
log-level: warn
log-format: json
audit-log-path: audit.log
kubeconfig: own.kubeconfig
context: test
upstream: []
probe-interval: 9s
reload-interval: 9s
listen: 127.0.0.1:0
admin-listen: 127.0.0.1:0
tls-cert-file: tls.crt
tls-private-key-file: tls.key
tls-san: [levee.example]
state-dir: state
max-connection-age: 20m
drain-timeout: 1m
handshake-timeout: 2s
stall-timeout: 2m
client-ca-file: own-ca.crt
proxy-client-cert-file: front.crt
proxy-client-key-file: front.key
shared-identity: [someone]
authn-cache-ttl: 1m
authz-cache-ttl: 1m
cache: [configmaps]
no-cache: ["*.example.test"]
warm: ["namespaces:json"]
max-staleness: 90s
bridge-gaps: true
max-cache-bytes: 256Mi
max-history-bytes: 8Mi
mirror-idle-timeout: 5m
bookmark-interval: 30s
lone-list-qps: 0
max-reread-time: 2s
max-forwarded-resumes: 8
client-qps: 50
client-burst: 500
max-client-watches: 100
max-client-connections: 100
max-connections: 1000
max-upstream-requests: 100
max-upstream-watches: 100
user-limits:
  someone: {qps: 200, burst: 8000, watches: 0, connections: 1000}
observe-replicas: 2
verify-interval: 5m
rules:
- {name: in-force, match: {users: [someone]}, max-age: 3s}
- {name: tried-out, match: {users: [someone-else]}, max-age: 3s, dry-run: true}
