//! The time that counting one request takes. It cannot be turned off, so it is timed by itself.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use anyhow::Result;
use http::{Request, Response};

use crate::{
    api::{identity::UserInfo, request::classify},
    http::Body,
    server::{Peer, tally_of},
    traffic::{Answered, Ledger, Recent},
};

/// Times the counting of one request, among as many nodes as a replica has rows for.
pub fn time_each() -> Result<Duration> {
    const NODES: u32 = 5000;
    const ROUNDS: u32 = 200;
    let request = Request::get("/apis/crd.projectcalico.org/v1/blockaffinities?resourceVersion=0&labelSelector=host%3Dnode-1")
        .header("user-agent", "calico-node/v0.0.0 (linux/amd64) kubernetes/$Format")
        .body(())?;
    let user = UserInfo {
        username: "system:serviceaccount:kube-system:calico-node".into(),
        ..UserInfo::default()
    };
    let peers =
        Vec::from_iter((0..NODES).map(|node| Peer::new(0, (node.to_be_bytes(), 1).into(), None)));
    let recent = Recent::new(Instant::now().into());
    let ledger = Ledger::default();
    let info = classify(request.method(), request.uri(), request.headers()).info;
    let started = Instant::now();
    for peer in peers.iter().cycle().take((NODES * ROUNDS) as usize) {
        let tally =
            tally_of(&recent, &black_box(&info).get(), request.headers(), peer, Some(&user));
        tally.add(|counts| &counts.hits, 1);
        tally.add(|counts| &counts.bytes, 1);
        let answered = Answered { user: &user.username, info: info.get(), forwarded_for: None };
        let mut entry = ledger.open(answered, &mut Response::new(()));
        entry.note_data(b"x");
        black_box(Body::empty().measured(move |data| {
            tally.add(|counts| &counts.bytes, data.len());
            entry.note_data(data);
        }));
    }
    Ok(started.elapsed() / (NODES * ROUNDS))
}
