//! The proxy's parsers, compiled on their own. `src/api/checks.rs` says what must hold of them.

#[path = "../../src"]
mod source {
    pub mod api;
}

pub use source::api;
