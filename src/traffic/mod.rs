//! Who asks for what, and what that costs the apiserver. Nothing here does I/O.

mod ledger;
mod length;
mod list_shape;
mod model;
pub mod prices;
pub mod reasons;
mod recent;
mod saving;
mod table;
#[cfg(test)]
mod tests;

pub use self::{
    ledger::{Answered, FromMirror, Ledger},
    length::Length,
    model::{ChargedRow, Model, Request, RequestRoute, Size, Work, is_narrow},
    recent::{Recent, Tally, TrafficRates},
    saving::Saving,
    table::{Names, RequestKind},
};
