//! Mirrors against a scripted apiserver, on a paused clock.

mod freshness;
mod history;
mod links;
mod max_age;
mod resumes;
mod states;
mod verification;
mod ways;
