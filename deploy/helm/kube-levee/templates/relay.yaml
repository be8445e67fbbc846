{{- if include "kube-levee.hasRelays" . }}
{{- $name := include "kube-levee.name" . }}
{{- $part := list . "relay" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kube-levee.partMetadata" $part | nindent 2 }}
    kube-levee.io/relay: {{ $name }}
  # Enrolled pods cannot do without it. Only a finished give-back deletes it.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  # A new relay listens beside the old one, which leaves only once the new one works.
  updateStrategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  # Longer than a new relay takes to exit if it reaches nothing. Until then, the old one answers its probes.
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- include "kube-levee.partLabels" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kube-levee.partLabels" $part | nindent 8 }}
        kube-levee.io/relay: {{ $name }}
    spec:
      {{- include "kube-levee.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      nodeSelector: {{ include "kube-levee.linuxNodeSelector" .Values.enroll.relayNodeSelector }}
      affinity: {{ include "kube-levee.affinity" .Values.enroll.relayAffinity }}
      tolerations: {{ .Values.enroll.relayTolerations | default (list (dict "operator" "Exists")) | toJson }}
      containers:
        # It declares no ports, or the scheduler would not put a new relay beside the old one.
        - name: relay
          {{- include "kube-levee.image" . | nindent 10 }}
          args:
            - relay
            - --node-name=$(NODE_NAME)
            - --directory=/var/run/kube-levee/directory
            - --tls-dir=/var/run/kube-levee/tls
            - --admin-listen={{ include "kube-levee.host" . }}:{{ include "kube-levee.relayAdminPort" . }}
            - --log-format=json
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # For `kube-levee doctor`, when you run it in this pod.
            - {name: KUBE_LEVEE_UPSTREAM_FILE, value: /var/run/kube-levee/directory/endpoints.json}
            - {name: KUBE_LEVEE_RELAY_TLS_DIR, value: /var/run/kube-levee/tls}
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /livez, port: {{ include "kube-levee.relayAdminPort" . }}}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: {{ include "kube-levee.relayAdminPort" . }}}
            timeoutSeconds: 5
            periodSeconds: 3
          resources: {{ include "kube-levee.partResources" .Values.enroll.relayResources }}
          volumeMounts:
            - {name: directory, mountPath: /var/run/kube-levee/directory, readOnly: true}
            - {name: tls, mountPath: /var/run/kube-levee/tls, readOnly: true}
      # `kube-levee enroll` makes both, so Helm never deletes them.
      volumes:
        - name: directory
          configMap: {name: {{ $name }}-relay}
        - name: tls
          secret: {secretName: {{ $name }}-relay-tls, defaultMode: 288}
{{- end }}
