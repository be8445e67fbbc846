//! Who may have how much: a quota for each client, and one fair limit on work sent upstream.

mod adaptive;
mod buffers;
mod client;
mod clients;
mod decaying;
mod fair_queue;
mod list_memory;
mod load;
mod rate;
mod rule_limits;
mod shedding;
mod slots;
mod upstream;
mod waits;

pub use self::{
    adaptive::Signal,
    buffers::{Buffers, Reservation},
    client::{Client, ClientKey, Limits, RequestCost},
    clients::{ClientSettings, Clients, Quota},
    decaying::DecayingSum,
    list_memory::{ListMemory, ListRoom},
    rate::Rate,
    rule_limits::RuleLimits,
    shedding::{ForwardedList, MAX_DELAY, Shedder},
    slots::{Slot, Slots},
    upstream::{Permit, UpstreamLimiter},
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
    #[error("this client has too many large responses open")]
    ClientResponses,
    #[error("too many large lists are being sent")]
    Responses,
    #[error("the apiserver is overloaded, and this account's lists are the likely cause")]
    Overload,
    #[error("this connection has presented too many new tokens")]
    Reviews,
    #[error("too many requests are waiting for the apiserver")]
    UpstreamBusy,
    #[error("too many watches and streams are open to the apiserver")]
    UpstreamWatches,
    #[error("the apiserver is unreachable")]
    Unreachable,
    #[error("it is over the rule's limit")]
    RuleLimit,
    #[error("the rule rejects it")]
    RuleReject,
}

impl Shed {
    /// Seconds to wait. client-go adds no jitter, so without ours the shed would return as one.
    pub fn retry_after(self) -> u32 {
        match self {
            Self::Unreachable | Self::UpstreamWatches | Self::ClientWatches => fastrand::u32(1..=5),
            Self::RuleReject => fastrand::u32(3..=10),
            _ => fastrand::u32(1..=3),
        }
    }
}
