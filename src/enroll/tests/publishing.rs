//! What is published: certificates and addresses.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::json;
use tokio::time::Instant;

use super::typed;
use crate::{
    enroll::{
        certificates::{Certificates, issue},
        publish::check_that_no_relays_are_older,
        sightings::{KEEP_DEPARTED, Sightings},
    },
    tls::{
        pki::LIFETIME,
        relay_link::{REPLICA_NAME, SERVICE_NAME},
    },
    upstream::directory::PublishedApiserver,
};

#[test]
fn a_new_ca_is_trusted_for_years_before_the_relay_needs_it() {
    let first = Certificates::renew([None, None, None], SystemTime::now()).unwrap();
    // Whether each is kept, and how many CAs agents trust.
    let after = |years: f64, lost: Option<usize>| {
        let mut stored = first.all().map(|stored| Some(stored.clone()));
        lost.into_iter().for_each(|at| stored[at] = None);
        let later =
            Certificates::renew(stored, SystemTime::now() + LIFETIME.mul_f64(years)).unwrap();
        let kept = [0, 1, 2].map(|at| later.all()[at] == first.all()[at]);
        (kept, later.trust_for(&later.relay).matches("BEGIN").count())
    };
    assert_eq!(after(0.5, None), ([true, true, true], 1));
    assert_eq!(after(0.8, None), ([true, true, false], 1));
    assert_eq!(after(7.5, None), ([false, true, false], 2));
    assert_eq!(after(9.99, None), ([false, false, false], 1));
    assert_eq!(after(0.0, Some(0)), ([false, true, true], 2));
    assert_eq!(after(0.0, Some(1)), ([true, false, true], 1));
}

#[test]
fn of_two_installations_only_the_older_starts_its_relays() {
    let relays = |name, second: u32| {
        let created = format!("2030-01-01T00:00:0{second}Z");
        let metadata = json!({ "namespace": "ns", "name": name, "creationTimestamp": created });
        typed::<DaemonSet>(json!({ "metadata": metadata }))
    };
    for all in [[relays("old", 1), relays("new", 2)], [relays("old", 1), relays("tied", 1)]] {
        check_that_no_relays_are_older(&all[0], &all).unwrap();
        let refusal = check_that_no_relays_are_older(&all[1], &all).unwrap_err().to_string();
        assert!(refusal.starts_with("ns/old already has"), "{refusal}");
    }
}

#[test]
fn an_apiserver_that_leaves_its_service_is_published_for_a_while() {
    let mut sightings = Sightings::default();
    let start = Instant::now();
    let apiserver = |&port| PublishedApiserver {
        url: String::new(),
        address: Some(([127, 0, 0, 1], port).into()),
    };
    let minute = Duration::from_secs(60);
    for (after, present, published, departed) in [
        (Duration::ZERO, &[1, 2][..], &[1, 2][..], &[][..]),
        (minute, &[2], &[1, 2], &[1]),
        (2 * minute, &[1], &[1, 2], &[2]),
        (2 * KEEP_DEPARTED, &[], &[1, 2], &[2]),
        (3 * KEEP_DEPARTED, &[1], &[1], &[]),
    ] {
        sightings.note(present.iter().map(apiserver), start + after);
        assert_eq!(sightings.all(), Vec::from_iter(published.iter().map(apiserver)), "{after:?}");
        assert_eq!(
            Vec::from_iter(sightings.departed().iter().map(|at| at.port())),
            departed,
            "{after:?}"
        );
    }
}

#[test]
fn only_the_replicas_key_is_good_for_the_apiservers_name() {
    let first = Certificates::renew([None, None, None], SystemTime::now()).unwrap();
    let stored_earlier = issue(&first.authority, &[REPLICA_NAME], LIFETIME).unwrap();
    assert!(!stored_earlier.covers(SERVICE_NAME));
    let stored = [first.authority.clone(), first.relay.clone(), stored_earlier].map(Some);
    let renewed = Certificates::renew(stored, SystemTime::now()).unwrap();
    assert!(renewed.replica.covers(SERVICE_NAME) && renewed.replica.covers(REPLICA_NAME));
    assert!(renewed.relay == first.relay && !renewed.relay.covers(SERVICE_NAME));
}
