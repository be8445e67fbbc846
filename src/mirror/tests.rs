//! Mirrors against a scripted apiserver, on a paused clock.

mod freshness;
mod history;
mod max_age;
mod resumes;
mod states;
mod verification;
mod ways;
