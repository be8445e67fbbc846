//! The load generator: simulated agents, each with its own token and its own TLS and HTTP/2
//! connection. It paces its load open-loop, and checks every answer as it measures.

mod admin_client;
mod agent;
pub mod counting;
pub mod fan_out;
mod fixture;
pub mod list_storm;
mod meter;
mod operations;
pub mod other_writes;
pub mod report;
pub mod requests;
pub mod rollout;
mod sample;
mod side;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::sample::AgentTally;
pub use self::{
    fixture::{Fixture, ObjectKind, Population, Updates, name as object_name},
    meter::UsageMeter,
    sample::{Sample, ServerCost},
    side::Side,
};
pub use crate::tls::files::install_provider;

/// The name under which [`Fixture`] was released.
#[deprecated = "use `Fixture`"]
pub type Arena = Fixture;

/// A bar that hides itself when there is no terminal.
fn progress(who: &str, doing: &str, len: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:28} {wide_bar} {pos}/{len}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(len as u64)
        .with_style(style)
        .with_message(format!("{who}: {doing}"))
        .with_finish(ProgressFinish::AndClear)
}
