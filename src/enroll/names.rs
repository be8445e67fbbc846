//! The labels, annotations and keys that we store in the cluster. Released ones never change.

/// Enrolled pods have this in their spec for as long as they live, so it cannot be a setting.
pub const RELAY_HOST: &str = "127.0.0.1";
pub const RELAY_PORT: &str = "7442";

/// Selects the replicas' Deployments and pods, of every installation.
pub const REPLICA_SELECTOR: &str = "app.kubernetes.io/name=kube-levee";

/// A label of enrolled pods, of relays, and of what we publish. Each has the installation's name.
pub const ENROLLED: &str = "kube-levee.io/enrolled";
pub const RELAY: &str = "kube-levee.io/relay";
pub const PUBLISHED: &str = "kube-levee.io/published";

/// The same for pods that are enrolled on the pod network, and for the replicas that can serve them.
pub const ENROLLED_ON_SERVICE: &str = "kube-levee.io/enrolled-on-service";
pub const SERVES_PODS: &str = "kube-levee.io/serves-pods";

/// It follows the installation's name in that of the Service for those pods.
pub const SERVICE_PART: &str = "api";

/// An annotation of that Service: the `kubernetes` Service's address. Pods are enrolled only while it is there.
pub const SECOND_ADDRESS: &str = "kube-levee.io/second-address";

/// An annotation of a pod or its workload. With `false` it opts out. With `true` it is enrolled although
/// a NetworkPolicy or a proxy may stand in its way.
pub const OPT_IN: &str = "kube-levee.io/enroll";

/// An annotation of an enrolled pod: the fingerprints of the CAs that it was given.
pub const TRUSTS: &str = "kube-levee.io/trusts";

/// An annotation of the published ConfigMap. While it is there, enrolled pods are given back.
pub const GIVING_BACK: &str = "kube-levee.io/giving-back";

/// A label of a ConfigMap, whose dry run shows whether the apiserver reaches the webhook.
pub const WEBHOOK_CHECK: &str = "kube-levee.io/webhook-check";

/// Each follows the installation's name in that of a Secret.
pub const SECRETS: [&str; 3] = ["ca", "relay-tls", "replica-tls"];

/// The key of a published ConfigMap that holds the CAs which enrolled pods trust.
pub const BUNDLE: &str = "ca.crt";
