//! Who asks for what, and what that costs the apiserver. Nothing here does I/O.

mod model;
pub mod reasons;
mod recent;
mod table;
#[cfg(test)]
mod tests;

pub use self::{
    model::{ChargedRow, Model, Request, RequestRoute, Size, Work, is_narrow},
    recent::{Recent, Tally, TrafficRates},
    table::{Names, RequestKind},
};
