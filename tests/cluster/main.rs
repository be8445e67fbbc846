//! The program against a real etcd and kube-apiserver. One binary, so that it is linked once and
//! most tests can share a control plane.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[path = "../harness/mod.rs"]
mod harness;

mod aggregated;
mod bench;
mod crd_life;
mod deploy;
mod differential;
mod doctor;
mod enrolment;
mod fan_out;
mod faults;
mod fewer_bytes;
mod forwarding;
mod freshness;
mod http2;
mod identity;
mod incident;
mod kubectl;
mod local_checks;
mod many_agents;
mod mirrors;
mod other_agents;
mod outages;
mod real_clients;
mod relay;
mod released;
mod replays;
mod replicas;
mod rules;
mod shared_gets;
mod shedding;
mod startup;
mod staying_right;
mod visibility;
