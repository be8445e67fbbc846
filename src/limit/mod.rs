//! Who may have how much: a quota for each client, and one fair limit on work sent upstream.

mod adaptive;
mod client;
mod decaying;
mod fair_queue;
mod rate;
mod slots;
mod upstream;
mod waits;

pub use self::{
    adaptive::Signal,
    client::{Client, ClientKey, Clients, Cost, Limits, Quota, Settings},
    decaying::DecayingSum,
    rate::Rate,
    slots::{Slot, Slots},
    upstream::UpstreamLimiter,
    waits::Waits,
};

/// Why a request got 429.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error, strum::IntoStaticStr,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Shed {
    #[error("this client is over its request rate")]
    ClientRate,
    #[error("this client has too many watches and streams open")]
    ClientWatches,
    #[error("this client has too many connections open")]
    ClientConnections,
    #[error("too many credentials and permissions are waiting for review")]
    Reviews,
    #[error("too many requests are waiting for the apiserver")]
    UpstreamBusy,
    #[error("too many watches and streams are open to the apiserver")]
    UpstreamWatches,
    #[error("the apiserver is unreachable")]
    Unreachable,
    #[error("the cache of this resource is not ready")]
    NotReady,
    #[error("the cache of this resource could not be proven fresh in time")]
    NoProof,
}

impl Shed {
    /// Seconds to wait. client-go adds no jitter, so without ours the shed would return as one.
    pub fn retry_after(self) -> u32 {
        match self {
            Self::Unreachable | Self::UpstreamWatches | Self::ClientWatches => fastrand::u32(1..=5),
            _ => fastrand::u32(1..=3),
        }
    }
}
