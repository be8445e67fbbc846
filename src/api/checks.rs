//! What must hold of each parser for any input. The property tests and the fuzz targets share these.

#![allow(clippy::unwrap_used, clippy::panic)]

use http::{HeaderMap, HeaderValue, Method, Uri, header};

use super::{
    accept::{Encoding, Projection},
    builtin,
    event::{Event, EventType, Framer},
    fields, labels,
    list::Page,
    noise::Noise,
    object::Object,
    render::{Detail, ListMeta, Renderer},
    request::{PathShape, classify},
    resource::{Pattern, Resource},
    schema::{Schema, Types, WatchList},
    selector::{Attribute, Operator},
    token::ContinueToken,
    units::{parse_duration, parse_size},
};

pub fn pod_schema(encoding: Encoding) -> Schema {
    let resource = Resource::new("", "v1", "pods");
    Schema {
        fields: builtin::fields(&resource),
        resource,
        encoding,
        types: Types { api_version: "v1".into(), kind: "Pod".into(), list_kind: "PodList".into() },
        namespaced: true,
        watch_list: WatchList::Served,
        warnings: Vec::new(),
    }
}

/// A request target, a newline, and an `Accept` header. Only a canonical path is ever a read.
pub fn request(input: &[u8]) {
    let mut lines = input.splitn(2, |byte| *byte == b'\n');
    let Some(Ok(uri)) = lines.next().map(Uri::try_from) else { return };
    let accept = lines.next().and_then(|accept| HeaderValue::from_bytes(accept).ok());
    let headers = HeaderMap::from_iter(accept.map(|accept| (header::ACCEPT, accept)));
    if let Ok(read) = classify(&Method::GET, &uri, &headers).read {
        let root = read.resource.discovery_path();
        let collection = read.resource.path(read.namespace.as_deref());
        let watched = collection.replacen(&root, &format!("{root}/watch"), 1);
        let expected = match read.shape {
            PathShape::Collection => collection,
            PathShape::WatchedCollection => watched,
            PathShape::WatchedObject => format!("{watched}/{}", read.name().unwrap_or_default()),
        };
        assert_eq!(expected, uri.path());
        assert!(!["%", "//", "/."].iter().any(|odd| uri.path().contains(odd)));
        assert!(read.name().is_none_or(|name| !name.contains('/')));
    }
}

/// Whatever parses means the same when it is written out and parsed again.
pub fn text(input: &[u8]) {
    let text = &*String::from_utf8_lossy(input);
    if let Some(requirements) = labels::parse(text) {
        let written = requirements.iter().map(|requirement| {
            let Attribute::Label(key) = &requirement.attribute else { panic!("not a label") };
            match &requirement.operator {
                Operator::In(values) => format!("{key} in ({})", values.join(",")),
                Operator::NotIn(values) => format!("{key} notin ({})", values.join(",")),
                Operator::Exists => key.clone(),
                Operator::DoesNotExist => format!("!{key}"),
                Operator::GreaterThan(bound) => format!("{key}>{bound}"),
                Operator::LessThan(bound) => format!("{key}<{bound}"),
            }
        });
        assert_eq!(labels::parse(&Vec::from_iter(written).join(",")).as_ref(), Some(&requirements));
    }
    for term in fields::parse(text).unwrap_or_default() {
        let value = term.value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        let written = format!("{}{}{value}", term.label, if term.equal { "==" } else { "!=" });
        // A label is not unescaped, so one with a backslash cannot always be written back.
        assert!(term.label.contains('\\') || fields::parse(&written) == Some(vec![term]));
    }
    let encoded = base64::Engine::encode(&base64::prelude::BASE64_URL_SAFE_NO_PAD, input);
    for token in [text, &encoded].into_iter().filter_map(ContinueToken::decode) {
        assert!(!token.start.starts_with('/') && !token.start.split('/').any(|part| part == ".."));
        assert_eq!(ContinueToken::decode(&token.encode()), Some(token));
    }
    if let Ok(pattern) = text.parse::<Pattern>() {
        assert_eq!(pattern.to_string().parse(), Ok(pattern));
    }
    let _ = (parse_duration(text), parse_size(text));
}

/// Bytes from upstream. An object that is accepted survives being written as an event and as a list.
pub fn upstream(encoding: Encoding, input: &[u8]) {
    let schema = pod_schema(encoding);
    let _ = (Page::parse(encoding, input), Event::parse(&schema, input));
    let mut framer = Framer::new(encoding);
    for chunk in input.chunks(7) {
        framer.push(chunk);
        while let Ok(Some(frame)) = framer.next_frame() {
            let _ = Event::parse(&schema, &frame);
        }
    }

    let Ok(object) = Object::parse(&schema, input) else { return };
    let renderer = Renderer { schema: &schema, detail: Detail::FULL };
    let mut frame = Vec::new();
    renderer.event(&mut frame, EventType::Deleted, &object, 1234);
    let frame = if encoding == Encoding::Protobuf { &frame[4..] } else { &frame };
    let Ok(Event::Change(EventType::Deleted, again)) = Event::parse(&schema, frame) else {
        panic!("unreadable event")
    };
    assert_eq!((&again.key, again.revision, again.uid()), (&object.key, 1234, object.uid()));
    assert!(again.labels().eq(object.labels()) && again.fields().eq(object.fields()));

    Noise::PodContainerStatus.is_all_that_differs(encoding, [input, again.item()]);
    let omitting =
        Renderer { detail: Detail { omits_managed_fields: true, ..Detail::FULL }, ..renderer };
    omitting.event(&mut Vec::new(), EventType::Deleted, &object, 1234);
    assert!(omitting.item_len(&object) <= renderer.item_len(&object));

    for projection in [Projection::Full, Projection::Metadata] {
        let renderer = Renderer { detail: Detail { projection, ..Detail::FULL }, ..renderer };
        let mut item = Vec::new();
        renderer.item(&mut item, &object);
        assert_eq!(item.len(), renderer.item_len(&object));
        let (head, tail) = renderer
            .list_envelope(&ListMeta { revision: Some(9), ..ListMeta::default() }, item.len());
        let body = [head, item, tail].concat();
        let page = Page::parse(encoding, &body).unwrap();
        assert_eq!((page.revision, page.items.len()), (9, 1));
        assert_eq!(Object::parse(&schema, page.items[0]).unwrap().metadata(), object.metadata());
    }
}
