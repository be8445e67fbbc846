//! Mirrors: one upstream list and watch for each resource and encoding that agents read.
//!
//! Each mirror has one task, which is its only writer. A state machine with no I/O makes that task's
//! decisions. Each file uses only those in the rows above its own:
//!
//! | Files | Job |
//! |---|---|
//! | `key`, `policy`, `budget`, `failure`, `open_listings` | Names and limits |
//! | `choice`, `costs`, `machine`, `metrics` | Decisions, with no I/O and no clock, and their counts |
//! | `source`, `pages`, `discovery`, `requests`, `warm` | Asking upstream |
//! | `settings`, `context`, `resumes`, `live`, `subscription`, `entry` | What readers see |
//! | `verification`, `fill`, `writer`, `task` | The task |
//! | `table` | All the mirrors |

mod budget;
mod choice;
mod context;
mod costs;
mod discovery;
mod entry;
mod failure;
mod fill;
mod key;
mod live;
mod machine;
mod metrics;
mod open_listings;
mod oversize;
mod pages;
mod policy;
mod requests;
mod resumes;
mod settings;
mod source;
mod subscription;
mod table;
mod task;
#[cfg(test)]
mod tests;
mod verification;
mod warm;
mod writer;

pub use self::{
    choice::Situation,
    costs::{Costs, PROOF, cost_of_a_list},
    entry::MirrorStatus,
    key::MirrorKey,
    live::{FreshList, FreshRead, Live, Proof},
    machine::MaxAge,
    open_listings::{OpenListing, TooSlow},
    policy::Policy,
    resumes::{HeldChanges, NoNetChanges},
    settings::MirrorSettings,
    subscription::{SentEvents, Subscription},
    table::Mirrors,
    warm::Warm,
};
