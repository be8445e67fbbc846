//! What the relay counts.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

type ByPeer<M> = Family<[(&'static str, &'static str); 1], M>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum PeerKind {
    Replica,
    Apiserver,
}

#[derive(Clone, Default)]
pub struct RelayMetrics {
    pub fallback: Gauge,
    pub can_fall_back: Gauge,
    connections: ByPeer<Gauge>,
    failures: ByPeer<Counter>,
}

/// Counts one connection until it is dropped.
pub struct Open(Gauge);

impl RelayMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        for to in [PeerKind::Replica, PeerKind::Apiserver] {
            drop(metrics.open(to));
            drop(metrics.failures.get_or_create(&[("to", to.into())]));
        }
        registry.register(
            "fallback",
            "1 while new connections go to the apiservers",
            metrics.fallback.clone(),
        );
        registry.register(
            "can_fall_back",
            "1 if the last attempt at a handshake with an apiserver worked",
            metrics.can_fall_back.clone(),
        );
        registry.register(
            "connections",
            "Agents' open connections, by where they lead",
            metrics.connections.clone(),
        );
        registry.register(
            "connect_failures",
            "Connections and checks that failed to open",
            metrics.failures.clone(),
        );
        metrics
    }

    pub fn open(&self, to: PeerKind) -> Open {
        let gauge = self.connections.get_or_create_owned(&[("to", to.into())]);
        gauge.inc();
        Open(gauge)
    }

    pub fn note_failure(&self, to: PeerKind) {
        self.failures.get_or_create(&[("to", to.into())]).inc();
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.dec();
    }
}
