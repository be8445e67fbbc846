//! Who asks for what, and what that costs the apiserver. Nothing here does I/O.

mod model;
mod recent;
mod table;
#[cfg(test)]
mod tests;

pub use self::{
    model::{Model, Request, Route, Size, Work, is_narrow},
    recent::{Recent, Report, Tally},
    table::{Kind, Names, RowId},
};
