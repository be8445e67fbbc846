//! A load-shedding proxy for the Kubernetes API.
//!
//! The product is the `kube-levee` program, and its interface is its flags, routes and metrics.
//! This library exports only the program's entry point.

mod admin;
mod api;
mod auth;
mod body;
mod cache;
mod cli;
mod files;
mod limit;
mod mirror;
mod pki;
mod reads;
mod server;
mod upstream;

pub use cli::main;
