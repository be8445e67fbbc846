//! What the scripted apiserver answers.

use std::{collections::HashMap, convert::Infallible, future::pending, sync::Arc};

use bytes::Bytes;
use futures_util::stream::poll_fn;
use http::{Method, Request, Response, header};
use http_body::Frame;
use http_body_util::StreamBody;
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

use super::{Apiserver, Asked, Fault, etcd::Write, seconds, wire::Shape};
use crate::{
    api::{Revision, status::Status},
    http::Body,
    upstream::ConnectionKind,
};

struct ScriptedCall {
    asked: Asked,
    user: String,
    method: Method,
    path: String,
    query: HashMap<String, String>,
    body: Value,
}

pub async fn answer(
    apiserver: Arc<Apiserver>,
    kind: ConnectionKind,
    request: Request<Incoming>,
) -> Response<Body> {
    let token =
        request.headers().get(header::AUTHORIZATION).map_or("", |value| value.to_str().unwrap());
    let user = token.trim_start_matches("Bearer ").split('.').next().unwrap().to_owned();
    if apiserver.state.lock().throttled_users.contains(&user) {
        let mut response = respond(429, "Too many requests, please try again later.");
        response.headers_mut().insert("x-kubernetes-pf-prioritylevel-uid", 1.into());
        return response;
    }
    let call = ScriptedCall::read(kind, user, request).await;
    let fault = {
        let mut state = apiserver.state.lock();
        state.received.push(call.asked);
        state.faults.get(&call.asked).copied()
    };
    match fault {
        None => apiserver.respond(call),
        Some(Fault::Status(code)) => respond(code, "a scripted fault"),
        Some(Fault::FailingCheck(name)) => {
            respond(500, format!("[+]ping ok\n[-]{name} failed: reason withheld\n"))
        }
        Some(Fault::Slow(delay)) => {
            let response = apiserver.respond(call);
            sleep(delay).await;
            response
        }
        Some(Fault::Silent) => pending().await,
    }
}

fn respond(code: u16, body: impl ToString) -> Response<Body> {
    let response = Response::builder().status(code).header(header::CONTENT_TYPE, "text/plain");
    response.body(Body::full(body.to_string())).unwrap()
}

impl ScriptedCall {
    async fn read(kind: ConnectionKind, user: String, request: Request<Incoming>) -> Self {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        let query = head.uri.query().unwrap_or_default();
        let accept = head.headers.get(header::ACCEPT).map_or("", |accept| accept.to_str().unwrap());
        let asked = match path.rsplit('/').next().unwrap() {
            _ if kind != ConnectionKind::Own => Asked::Forwarded,
            _ if query == "timeout=10s" => Asked::Delay,
            "readyz" => Asked::Readyz,
            "tokenreviews" => Asked::TokenReview,
            "subjectaccessreviews" => Asked::AccessReview,
            _ if query.ends_with("kube-levee-probe&resourceVersion=0") => Asked::WatchCache,
            _ if query.contains("kube-levee-probe") && query.contains('&') => Asked::Discovery,
            _ if query.contains("kube-levee-probe") => Asked::Probe,
            _ if query.contains("watch") && accept.contains("Metadata") => Asked::Witness,
            _ if query.contains("watch") => Asked::Watch,
            _ if query.contains("limit") && accept.contains("Metadata") => Asked::Verification,
            _ if query.contains("limit") => Asked::List,
            _ if accept.contains("Metadata") => Asked::Get,
            _ => Asked::Discovery,
        };
        let body = Body::new(body).read_to_end(usize::MAX).await.unwrap_or_default();
        Self {
            asked,
            user,
            method: head.method,
            path: path.into(),
            query: form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
            body: serde_json::from_slice(&body).unwrap_or_default(),
        }
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.query.get(key).map(|text| text.parse().unwrap())
    }

    /// The only selectors are one name, or one `host`.
    fn selects(&self, write: &Write) -> bool {
        let selector = self.query.get("fieldSelector").or(self.query.get("labelSelector"));
        selector.is_none_or(|selector| selector.split(['=', ',']).nth(1) == Some(&write.name))
    }
}

impl Apiserver {
    fn respond(self: Arc<Self>, call: ScriptedCall) -> Response<Body> {
        let resources = |kind, names: &[&str]| {
            let info = |name| json!({ "name": name, "namespaced": false, "kind": kind, "verbs": ["list", "watch"], "storageVersionHash": "h" });
            respond(200, json!({ "resources": Vec::from_iter(names.iter().map(info)) }))
        };
        let spec = &call.body["spec"];
        let path = call.path.clone();
        let build = self.state.lock().build;
        match Vec::from_iter(path.split('/').skip(1))[..] {
            [.., "tokenreviews"] => {
                let (user, _) = spec["token"].as_str().unwrap().split_once('.').unwrap_or_default();
                let status =
                    json!({ "authenticated": !user.is_empty(), "user": { "username": user } });
                respond(201, json!({ "status": status }))
            }
            [.., "subjectaccessreviews"] => {
                let denied =
                    self.state.lock().denied_users.iter().any(|user| spec["user"] == **user);
                respond(201, json!({ "status": { "allowed": !denied } }))
            }
            ["api", "v1"] => resources("Node", &["nodes"]),
            ["apis", "a.test", "v1"] => resources("Widget", &["widgets", "gadgets"]),
            ["apis", "a.test"] => respond(200, json!({ "versions": [{ "version": "v1" }] })),
            ["version"] => respond(200, json!({ "gitVersion": build })),
            ["api", "v1", "nodes"] => self.collection("nodes", Shape::Builtin(build), call),
            ["api", "v1", "nodes", name] => self.object("nodes", name, &call),
            ["apis", "a.test", "v1", plural, name] => self.object(plural, name, &call),
            ["apis", "a.test", "v1", plural @ ("widgets" | "gadgets")] => {
                self.collection(plural, Shape::Custom, call)
            }
            ["apis", "a.test", ..] => respond(404, "not found"),
            _ => respond(200, "{}"),
        }
    }

    /// The names `huge` and `deprecated` have answers to match.
    fn object(&self, plural: &str, name: &str, call: &ScriptedCall) -> Response<Body> {
        if self.state.lock().denied_users.contains(&call.user) {
            return respond(403, "forbidden");
        }
        let objects = self.etcd.objects(plural);
        let Some(object) = objects.iter().find(|object| object.name == name) else {
            let mut response = respond(404, "not found");
            response.headers_mut().insert("audit-id", 1.into());
            return response;
        };
        let padding = " ".repeat(if name == "huge" { 2 << 20 } else { 0 });
        let mut response = respond(200, Shape::Custom.get(object) + &padding);
        if name == "deprecated" {
            response.headers_mut().insert(header::WARNING, 299.into());
        }
        response
    }

    fn collection(
        self: Arc<Self>,
        plural: &str,
        shape: Shape,
        call: ScriptedCall,
    ) -> Response<Body> {
        if call.method == Method::POST {
            self.etcd.put(plural, call.body["metadata"]["name"].as_str().unwrap());
            return respond(201, "{}");
        }
        if self.state.lock().broken.iter().any(|broken| broken == plural) {
            match call.asked {
                Asked::Watch => return respond(429, "storage is (re)initializing"),
                Asked::List | Asked::Forwarded => return respond(500, "conversion webhook failed"),
                _ => {}
            }
        }
        let old = self.state.lock().old;
        let streaming = call.query.contains_key("sendInitialEvents");
        if old && streaming && !self.state.lock().has_watch_list {
            return respond(422, "sendInitialEvents is forbidden");
        }
        let watching = call.query.contains_key("watch");
        let cached = call.number("resourceVersion") == Some(0);
        if !cached && (streaming || (!old && !watching)) {
            self.state.lock().progress.insert(plural.into(), self.etcd.revision());
        }
        let exact = call
            .number("resourceVersion")
            .filter(|_| call.query.get("resourceVersionMatch").is_some_and(|how| how == "Exact"));
        if exact.is_some_and(|revision| !self.etcd.has_state_at(revision)) {
            return respond(410, "too old");
        }
        let missed = self.state.lock().missed.clone();
        let objects = self.etcd.objects_by(plural, |write| {
            call.selects(write)
                && !missed.contains(&write.revision)
                && exact.is_none_or(|at| write.revision <= at)
        });
        let is_metadata = matches!(call.asked, Asked::Witness | Asked::Verification);
        let shape = if is_metadata { Shape::ProtobufMetadata } else { shape };
        if !watching {
            let latest = if cached { self.cache_revision(plural) } else { self.etcd.revision() };
            return Response::new(Body::full(shape.list(&objects, exact.unwrap_or(latest))));
        }
        let (frames, mut queued) = mpsc::unbounded_channel();
        let from = call.number("resourceVersion").filter(|from| *from > 0 && !streaming);
        if from.is_none() {
            objects.iter().for_each(|object| drop(frames.send(shape.event("ADDED", object))));
            drop(frames.send(shape.bookmark(self.etcd.revision(), true)));
        }
        let from = from.unwrap_or(self.etcd.revision());
        let plural = plural.to_owned();
        let end = self.state.lock().end_watches.clone();
        tokio::spawn(end.run_until_cancelled_owned(self.watch(plural, shape, call, from, frames)));
        let frame = |bytes| Ok::<_, Infallible>(Frame::data(Bytes::from(bytes)));
        let frames = poll_fn(move |cx| queued.poll_recv(cx).map(|bytes| bytes.map(frame)));
        Response::new(Body::new(StreamBody::new(frames)))
    }

    async fn watch(
        self: Arc<Self>,
        plural: String,
        shape: Shape,
        call: ScriptedCall,
        from: Revision,
        frames: mpsc::UnboundedSender<Vec<u8>>,
    ) {
        let oldest = self.state.lock().history_from;
        if from < oldest {
            return drop(frames.send(shape.error(&Status::too_old(from, oldest))));
        }
        let _open = (call.asked == Asked::Forwarded).then(|| self.forwarded_watches.clone());
        let mut deadline = Instant::now() + seconds(call.number("timeoutSeconds").unwrap_or(1800));
        if call.asked == Asked::Watch {
            deadline -= self.state.lock().watches_end_early_by;
        }
        let mut writes = self.etcd.subscribe();
        let mut held = self.events_held.subscribe();
        let mut sent = from;
        let mut bookmark_at = self.next_bookmark(deadline);
        let mut bookmark_due = false;
        loop {
            if call.asked == Asked::Watch {
                drop(held.wait_for(|held| !held).await);
            }
            for write in self.etcd.writes_after(&plural, sent) {
                sent = write.revision;
                if call.selects(&write) && !self.state.lock().missed.contains(&write.revision) {
                    drop(frames.send(shape.event(write.event_type.name(), &write)));
                }
            }
            let reached = self.cache_revision(&plural);
            if std::mem::take(&mut bookmark_due)
                && reached > from
                && call.query.contains_key("allowWatchBookmarks")
            {
                drop(frames.send(shape.bookmark(reached, false)));
            }
            tokio::select! {
                _ = writes.changed() => {}
                () = sleep_until(bookmark_at) => {
                    bookmark_due = true;
                    bookmark_at = self.next_bookmark(deadline);
                }
                () = sleep_until(deadline) => return,
                () = frames.closed() => return,
            }
        }
    }

    /// How far the watch cache of a resource has got, by changes or by probes.
    fn cache_revision(&self, plural: &str) -> Revision {
        let changed = self.etcd.writes_after(plural, 0).last().map(|write| write.revision);
        let state = self.state.lock();
        changed.max(state.progress.get(plural).copied()).unwrap_or(1).max(state.history_from)
    }

    /// After a minute, or 2 s before the deadline if that is sooner; rounded to a tick.
    fn next_bookmark(&self, deadline: Instant) -> Instant {
        let now = Instant::now();
        let last = deadline - seconds(2);
        if last <= now {
            return deadline + seconds(1);
        }
        let tick = |at: Instant| (at - self.started).as_secs();
        self.started + seconds(tick(last.min(now + seconds(60))).max(tick(now) + 1))
    }
}
