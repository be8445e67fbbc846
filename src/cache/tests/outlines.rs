//! Which lists share an outline, and that it changes no answer.

use super::*;
use crate::{
    api::{accept::Projection, object::Key, render::Renderer},
    cache::outline::Outline,
};

const EVERYTHING: Selection = SELECTIONS[0];

const OF_ANOTHER_NAMESPACE: Selection =
    Selection { namespace: Some("a0"), labels: "", fields: "", matches: |p| p.namespace == "a0" };

fn filled(encoding: Encoding, rng: &mut Rng) -> Etcd {
    let mut etcd = Etcd::new(encoding, 20, 30_000);
    (0..200).for_each(|_| drop(etcd.write(rng)));
    etcd
}

#[test]
fn a_herd_measures_its_list_once_whatever_is_listed_by_selectors_meanwhile() {
    let rng = &mut Rng::with_seed(1);
    let mut etcd = filled(Encoding::Protobuf, rng);
    let schema = etcd.schema.clone();
    let mut cache = Cache::new(schema.clone(), etcd.list(Store::default()), 0);
    let outline = |cache: &Cache, selection: Selection| {
        let view = View::new(cache.snapshot(), selection.resolve(&schema), true);
        let renderer = Renderer { schema: &schema, detail: Detail::FULL };
        Outline::of(&view, &Key::default(), usize::MAX, renderer)
    };
    let first = outline(&cache, EVERYTHING);
    assert!(first.runs.len() > 1);

    let of_one_node = SELECTIONS[4];
    outline(&cache, of_one_node);
    // A bookmark changes no object.
    etcd.revision += 1;
    cache.advance(etcd.revision);
    assert!(Arc::ptr_eq(&first, &outline(&cache, EVERYTHING)));

    let write = etcd.write(rng);
    etcd.deliver(&write, &mut cache);
    assert!(!Arc::ptr_eq(&first, &outline(&cache, EVERYTHING)));
}

#[test]
fn an_unread_listing_keeps_no_outline_alive_and_goes_on_without_it() {
    for (seed, encoding) in [(1, Encoding::Json), (2, Encoding::Protobuf)] {
        let etcd = filled(encoding, &mut Rng::with_seed(seed));
        let segments = Segments::new(64 << 20);
        let mut cache = Cache::new(etcd.schema.clone(), etcd.list(Store::default()), 0);
        let whole = etcd.body(cache.snapshot(), EVERYTHING, Paging::default(), false, &segments);
        let built = segments.built();
        for chunks_read in 0..5 {
            let view = View::new(cache.snapshot(), EVERYTHING.resolve(&etcd.schema), true);
            let renderer = Renderer { schema: &etcd.schema, detail: Detail::FULL };
            let outline =
                Arc::downgrade(&Outline::of(&view, &Key::default(), usize::MAX, renderer));
            let mut listing =
                Listing::list(view, etcd.schema.clone(), Detail::FULL, Paging::default(), false);
            let mut chunks = std::iter::from_fn(|| listing.next_chunk(&segments, None));
            let mut body = Vec::from_iter(chunks.by_ref().take(chunks_read));

            assert_eq!(outline.strong_count(), 1);
            cache.sweep();
            assert_eq!(outline.strong_count(), 0);
            body.extend(chunks);
            assert!(body.concat() == whole && segments.built() == built);
        }
    }
}

/// Each list differs from the one before in one respect, which is when a wrong outline could be reused.
#[test]
fn a_list_is_the_same_after_any_other() {
    for (seed, encoding) in [(1, Encoding::Json), (2, Encoding::Protobuf)] {
        let rng = &mut Rng::with_seed(seed);
        let mut etcd = filled(encoding, rng);
        let segments = Segments::new(64 << 20);
        let mut stores = vec![etcd.list(Store::default())];
        let mut at = 0;
        let mut selection = EVERYTHING;
        let mut paging = Paging::default();
        let mut detail = Detail::FULL;
        for step in 0..800 {
            match rng.u8(..8) {
                0 => {
                    // After an upgrade, the objects have other bytes at the same revision.
                    if rng.bool() {
                        etcd.upgrades += 1;
                    } else {
                        etcd.write(rng);
                    }
                    stores.push(etcd.list(stores[at].clone()));
                    at = stores.len() - 1;
                }
                1 => at = rng.usize(..stores.len()),
                2 => {
                    let choices = [EVERYTHING, SELECTIONS[1], OF_ANOTHER_NAMESPACE, SELECTIONS[2]];
                    selection = rng.choice(choices).unwrap();
                    paging.namespace = selection.namespace.filter(|_| rng.bool());
                }
                3 => paging.start = rng.choice([None, Some("a/p1"), Some("p5")]).unwrap(),
                4 => paging.limit = rng.choice([None, Some(3), Some(25)]).unwrap(),
                5 => detail.omits_managed_fields ^= true,
                6 => {
                    detail.projection =
                        rng.choice([Projection::Full, Projection::Metadata]).unwrap();
                }
                _ => {}
            }
            let body = |store: Store, segments: &Segments| {
                let view = View::new(store, selection.resolve(&etcd.schema), true);
                let mut listing = Listing::list(view, etcd.schema.clone(), detail, paging, false);
                Vec::from_iter(std::iter::from_fn(|| listing.next_chunk(segments, None))).concat()
            };
            let mut alone = stores[at].clone();
            alone.last_outline = Arc::default();
            let is_same = body(stores[at].clone(), &segments) == body(alone, &Segments::new(0));
            assert!(is_same, "seed {seed}, step {step}");
        }
    }
}
