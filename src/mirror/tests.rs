//! Mirrors against a scripted apiserver, on a paused clock.

mod freshness;
mod max_age;
mod states;
mod ways;
