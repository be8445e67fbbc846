//! What a relay and a replica agree on.
//!
//! A relay checks a replica over a connection of its own, which carries no HTTP. The replica sends a
//! byte at each heartbeat for as long as it is ready, and then closes it. So one small write shows
//! that the path from this node works, that the replica runs, and that it is ready.

use std::time::Duration;

/// The name in every replica's certificate. A relay's own certificate does not have it.
pub const REPLICA_NAME: &str = "replica.kube-levee.invalid";

/// The name that enrolled pods on the pod network ask for. The apiservers' certificates have it too, and a
/// relay's must never have it.
pub const SERVICE_NAME: &str = "kubernetes.default.svc";

/// The ALPN name of a check.
pub const CHECK_PROTOCOL: &[u8] = b"kube-levee-check";

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(1500);
