//! Mirrors against a scripted apiserver, on a paused clock.

mod freshness;
mod states;
