# An agent that asks the apiserver every few seconds, and notes each result in its node's /var/log/witness.
# A pod that starts while the ConfigMap `witness` has the key BROKEN crash-loops.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: calico-node, namespace: kube-system}}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: witness}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
    subjects: [{kind: ServiceAccount, namespace: kube-system, name: calico-node}]
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: witness, namespace: kube-system}
    spec:
      selector: {matchLabels: {app: witness}}
      template:
        metadata: {labels: {app: witness}}
        spec:
          hostNetwork: true
          serviceAccountName: calico-node
          tolerations: [{operator: Exists}]
          terminationGracePeriodSeconds: 1
          containers:
            - name: witness
              image: images.test/tools:1
              envFrom: [{configMapRef: {name: witness, optional: true}}]
              command:
                - busybox
                - sh
                - -c
                - |
                  test -z "$BROKEN" || exit 1
                  while true; do
                    if said=$(busybox timeout 30 kubectl get --raw "/api/v1/nodes?resourceVersion=0" 2>&1); then
                      echo reached >>/var/log/witness
                      busybox touch /has-reached
                    else
                      echo "lost: $said" >>/var/log/witness
                    fi
                    busybox sleep 2
                  done
              readinessProbe:
                exec: {command: [busybox, test, -e, /has-reached]}
                periodSeconds: 2
                timeoutSeconds: 30
              volumeMounts: [{name: log, mountPath: /var/log}]
          volumes: [{name: log, hostPath: {path: /var/log}}]
