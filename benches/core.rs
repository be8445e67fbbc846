//! The hot functions, without I/O.

#![allow(clippy::unwrap_used, missing_docs)]

// The core depends on nothing else in the crate, so it is compiled here rather than exported.
#[allow(dead_code, unused_imports)]
#[path = "../src"]
mod source {
    pub mod api;
    pub mod cache;
}

use std::{sync::Arc, task::Waker};

use criterion::{Criterion, criterion_group, criterion_main};
use source::{
    api::{
        self, accept::Encoding, checks::pod_schema, event::EventType, object::Object,
        render::Detail, selector::Selector, tests::Pod,
    },
    cache::{self, Cache, Listing, Paging, Segments, Store},
};

fn pod(number: u64, revision: u64) -> Pod {
    let labels = [("app".into(), format!("app-{}", number % 50))].into();
    let (name, node) = (format!("pod-{number}"), format!("node-{number}"));
    Pod {
        namespace: "default".into(),
        name,
        uid: number,
        revision,
        labels,
        node,
        host_network: false,
        note: "x".repeat(2000),
        managers: Vec::new(),
        restarts: 0,
    }
}

fn parsing(criterion: &mut Criterion) {
    let uri = "/api/v1/pods?allowWatchBookmarks=true&fieldSelector=spec.nodeName%3Dn&labelSelector=%21a.io%2Fb&resourceVersion=5&watch=true";
    let (uri, headers) = (uri.parse().unwrap(), http::HeaderMap::new());
    criterion.bench_function("classify a watch", |b| {
        b.iter(|| api::request::classify(&http::Method::GET, &uri, &headers))
    });
    for encoding in [Encoding::Json, Encoding::Protobuf] {
        let (schema, bytes) = (pod_schema(encoding), pod(1, 1).encode(encoding));
        criterion.bench_function(&format!("scan a pod in {}", encoding.name()), |b| {
            b.iter(|| Object::parse(&schema, &bytes))
        });
    }
}

fn serving(criterion: &mut Criterion) {
    const PODS: u64 = 5000;
    let schema = Arc::new(pod_schema(Encoding::Protobuf));
    let object = |number, revision| {
        Object::parse(&schema, &pod(number, revision).encode(schema.encoding)).unwrap()
    };
    let (mut cache, mut watchers) =
        (Cache::new(schema.clone(), Store::default(), 8 << 20), Vec::new());
    (0..PODS).for_each(|number| cache.apply(EventType::Added, object(number, number + 1)).unwrap());
    for number in 0..PODS {
        let fields = api::fields::parse(&format!("spec.nodeName=node-{number}")).unwrap();
        watchers.push(
            cache
                .subscribe(Selector::resolve(&schema, None, &[], &fields).unwrap().into(), PODS)
                .unwrap(),
        );
    }
    criterion.bench_function("an update among 5,000 per-node feeds", |b| {
        b.iter(|| {
            let revision = cache.revision() + 1;
            cache.apply(EventType::Modified, object(revision % PODS, revision)).unwrap();
            cache.poll_and_encode(watchers[(revision % PODS) as usize], Waker::noop(), None)
        });
    });
    let segments = Segments::new(64 << 20);
    criterion.bench_function("list 5,000 pods from compressed segments", |b| {
        b.iter(|| {
            let mut listing = Listing::list(
                cache::View::new(cache.snapshot(), Selector::default(), schema.namespaced),
                schema.clone(),
                Detail::FULL,
                Paging::default(),
                true,
            );
            let mut gzip = cache::gzip::Stream::default();
            std::iter::from_fn(|| listing.next_chunk(&segments, Some(&mut gzip))).count()
        });
    });
}

criterion_group!(benches, parsing, serving);
criterion_main!(benches);
